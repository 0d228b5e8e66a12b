---
upgrade:
  - |
    ``flavor check`` now also names a flavor whose grouped disks fit on no host,
    and then exits with 1. Its ``fix`` is empty.

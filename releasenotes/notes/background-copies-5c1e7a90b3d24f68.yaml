---
fixes:
  - |
    A new drive that hung during ``volume move`` or ``group drain`` froze the
    guest, and Ctrl-C did not free it. The guest's writes no longer wait for
    the new drive. If the guest writes faster than the copy, its writes are
    slowed until the copy ends. Snapshots of grouped roots do the same, so
    they end under a busy guest too.
upgrade:
  - |
    A hard reboot now cancels a move of the server's disk. It used to be
    refused.

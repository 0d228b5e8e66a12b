---
features:
  - |
    A resize or cold migration copies grouped disks while the guest runs. It
    then shuts the guest down as Nova's settings say, and sends only the last
    writes. A guest that writes faster than the link carries is slowed
    meanwhile. If the server also has a large root or ephemeral file on the
    default storage, that goes the same way, and loses its backing file.
upgrade:
  - |
    A resize to a host with the previous release still keeps the guest off
    while its disks are copied.

---
fixes:
  - |
    A resize or cold migration of a server with grouped disks recovers by
    itself when nova-compute, libvirtd, QEMU, a host or the network fails, and
    so does its confirm or revert. The server ends on one host, with the right
    flavor, ports, Cinder attachments and allocation, and the other copy is
    erased. If the guest cannot start on the destination and has never run
    there, the server returns to the source.
  - |
    A power cut on the destination just after a resize could cut short the disk
    files that Nova had sent. For a server with grouped disks, they are now
    synced before Nova names the destination.
  - |
    A revert no longer erases the destination's grouped disks while the
    source's nova-compute is down. It continues when the source is back.

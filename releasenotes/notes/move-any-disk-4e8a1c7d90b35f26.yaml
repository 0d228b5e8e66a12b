---
features:
  - |
    ``group cordon`` closes a drive to new volumes, and ``group drain`` moves
    everything off it while the servers keep running. ``volume move`` moves one
    volume, and ``volume extend --move`` moves one that cannot grow in place.
  - |
    A resize takes root, ephemeral and swap disks from qcow2 or raw files to a
    disk group, and back, with their data and serials. Existing servers can
    therefore move onto a group, and a host can return to stock Nova and keep
    its servers. nova-compute needs ``qemu-nbd`` for this.
upgrade:
  - |
    From the first release: restart nova-compute before you cordon a drive or
    move a volume. Upgrade both hosts before you resize a server between the
    default storage and a disk group, or live-migrate a server whose disk was
    moved while it ran.

---
features:
  - |
    ``group cordon`` closes a drive to new volumes, and ``group drain`` moves
    everything off it while the servers keep running. ``volume move`` moves one
    volume, and ``volume extend --move`` moves one that cannot grow in place. See
    "Replacing a drive before it fails" in the manual.
  - |
    A resize now takes root, ephemeral and swap disks from qcow2 or raw files to
    a disk group, and back, with their data and serials. So existing servers can
    move onto a group, and a host can return to stock Nova without losing any.
upgrade:
  - |
    Restart nova-compute after the upgrade, before you move a volume. An older
    nova-compute does not know of cordons or of moves.
  - |
    Upgrade both hosts before you resize a server between the default storage and
    a disk group. A server whose disk was moved while it ran can live-migrate to an
    older host only after a hard reboot.
  - |
    nova-compute needs ``qemu-nbd``, which comes with ``qemu-img``, for such a resize.

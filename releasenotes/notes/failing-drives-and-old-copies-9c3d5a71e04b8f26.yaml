---
features:
  - |
    ``group retest DISK`` takes a ``failing`` drive back into use after a
    repair. ``volume choose NAME --drive DISK`` says which copy of a volume is
    current, if the host cannot prove it.
upgrade:
  - |
    A drive has the new state ``failing``, and a volume has the new state
    ``unerased``, in the listings and in the metrics.
fixes:
  - |
    A drive that could be read but failed writes was shown as ``ok``, and made
    builds and deletes fail. It is now ``failing``, and takes no new volumes.
    The build that finds the fault uses another drive. You can cordon, drain
    and release the drive, and delete its servers. Each command names the data
    that it could not erase.
  - |
    After an interrupted ``volume move`` and the loss of ``drives.json``, a
    server could start from the old copy of its disk. Such a start now fails,
    and ``doctor`` names the volume. The unfinished copy of such a move is now
    erased with its server.
  - |
    A guest stayed paused if ``[replicas] state_path`` became full at the switch
    of a ``volume move``.
  - |
    ``group drain`` exited with 1 after an earlier drain was killed at the end
    of a move.

---
upgrade:
  - |
    From the first release: upgrade nova-serials before you upgrade QEMU to 9.1
    or later, and then run ``nova-serials disk audit`` on each host. It warns
    of each USB disk that has a serial of 36 characters. On the new QEMU such a
    disk starts with the first 20, so its path in ``/dev/disk/by-id`` changes.
    Until then its guest cannot live-migrate to the new QEMU, or be suspended
    or resumed on it.
fixes:
  - |
    A guest with a local disk on USB now starts on QEMU 9.1 and later. A new USB
    disk gets the first 20 characters of its serial on every host, and the device
    metadata, ``disk list`` and ``disk find`` show those 20. A Cinder volume on
    USB still does not start there, as with stock Nova.
  - |
    ``nova-serials disk find`` reads a line from a guest's journal, in which
    systemd writes each hyphen as ``\x2d``.
  - |
    ``nova-serials-guest`` finds a USB disk that shows more of its serial than the
    metadata has.

---
fixes:
  - |
    On Nova 34, nova-compute could hang until it was restarted, if libvirtd
    died during a call. It now connects again.

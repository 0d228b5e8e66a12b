---
fixes:
  - |
    On a processor with SHA instructions and a QEMU before 10, a build or a
    move of an encrypted server failed now and then with ``Unable to get
    accurate CPU usage``. New volumes derive their keys with SHA-512, which
    QEMU can time. Existing volumes need no change.

---
features:
  - |
    The wheel now holds the udev rule, the watcher's unit, the samples and the
    guest's files. ``host install`` puts them in place, and ``host uninstall``
    removes them. ``doctor`` warns of missing or outdated files, and of an
    initramfs that lacks the rule.
upgrade:
  - |
    On each host with disk groups, run ``nova-serials host install``. If you
    wrote the command's path into the watcher's unit, pass ``--force``.

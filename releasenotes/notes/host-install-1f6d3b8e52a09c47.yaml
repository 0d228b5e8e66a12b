---
features:
  - |
    The wheel holds the udev rule, the unit of ``replica watch``, the alert
    rules, the samples and the guest's files. ``host install`` puts them in
    place, and ``host uninstall`` removes them. ``doctor`` warns of missing or
    outdated files, and of an initramfs that lacks the rule.
upgrade:
  - |
    After every upgrade, run ``nova-serials host install`` on each host with
    disk groups. If you have edited one of its files, as by writing the
    command's path into the unit, pass ``--force``.

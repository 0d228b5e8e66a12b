---
fixes:
  - |
    ``nova-serials db status`` and ``--help`` say that ``db contract`` is
    optional. A cell in the phase ``migrated`` needs nothing more.

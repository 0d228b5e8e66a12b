---
fixes:
  - |
    The table of ``nova-serials db status`` and the ``--help`` of the ``db``
    commands now say that ``db contract`` is optional. A cell in the phase
    ``migrated`` needs nothing more. The output for scripts, such as
    ``-f json``, has the same keys and values as before.

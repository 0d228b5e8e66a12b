---
features:
  - |
    Tables fit in 120 columns, and ``--long`` shows the rest. A command says on
    standard error what it has changed, and that a table is empty.
  - |
    Every command that takes a server takes its name. ``volume move`` and
    ``volume extend`` also take a server and a disk, as in ``db1 disk.eph0``.
upgrade:
  - |
    Default tables have fewer columns, and wrap long text. If a script reads
    one, add ``--long``, or better ``-f json``. ``-c`` and the other formats
    have not changed. For a cron job that should be silent, add ``-q``.

---
features:
  - |
    ``nova-serials db status``, ``expand``, ``migrate`` and ``contract`` give
    every block device mapping a uuid and make the column NOT NULL, in every
    cell and while Nova runs. They work on MariaDB, MySQL, PostgreSQL and
    SQLite, from Pike's schema on, and need no Nova on the machine.
  - |
    ``nova-serials-manage`` is ``nova-manage`` with that migration in place of
    Nova's ``populate_uuids``. Use it for ``db online_data_migrations`` in
    upgrade scripts: the output and the exit codes are the same, and it visits
    every cell.
upgrade:
  - |
    ``nova-serials db contract`` is optional. Run ``db contract --undo`` before
    you take a cell back to a Nova older than Queens, which writes no uuid.

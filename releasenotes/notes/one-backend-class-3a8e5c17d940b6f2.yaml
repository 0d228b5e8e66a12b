---
upgrade:
  - |
    A policy of your own, which is a subclass of
    ``nova_serials.groups.backend.Backend``, needs six more methods: ``adopt``,
    ``cordon``, ``rename``, ``mark_rival``, ``record_erased`` and
    ``record_owed``. Its ``scan`` must also call ``self.trusts`` for each label,
    and leave out a drive that is not trusted: nova-serials no longer checks
    that afterwards. No volume may lie in the first 4 KiB of a drive, and each
    volume needs an ``id`` that no other has. The policy then gets cordons,
    moves and erases that continue after a restart.

    Upgrade the policy's package together with nova-serials. While it lacks a
    method, no disk group of that host can be used, and the error names the
    method. The classes ``Resumable``, ``Movable``, ``Vetting`` and
    ``InDirectory`` are gone, so derive from ``Backend`` alone.
    ``tests/rigs/drives/ledger_policy.py`` in the source is an example.

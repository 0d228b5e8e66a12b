---
features:
  - |
    ``nova-serials`` takes ``--config-dir``. It and ``--config-file`` may come
    before the command's name, as with ``nova-manage``.
  - |
    A groups file may use YAML merge keys (``<<``), may be the ``config.json``
    entry of a ConfigMap alone, and may have comments anywhere in JSON. A group
    with an empty ``re`` claims no disk, and keeps the drives that it has.
upgrade:
  - |
    From the first release: ``nova-serials-compute`` now reads
    ``nova-compute.conf`` and ``nova-compute.conf.d`` by default, as
    ``nova-compute`` does. If you start it without ``--config-file``, check
    that ``compute_driver`` in those files is ``serials.LibvirtDriver`` or is
    not set. ``nova-serials`` and ``nova-serials-manage`` now also read
    ``nova-manage.conf`` and ``nova-manage.conf.d``.
fixes:
  - |
    Values in ``nova.conf`` may use any of Nova's variables, such as
    ``$state_path``. ``$host`` and ``$my_ip`` have Nova's defaults; they were
    empty unless set.
  - |
    A slow disk pattern can no longer hold the host's lock without end.
    Matching has a time limit, after which the operation fails and names the
    pattern. Patterns such as ``(sda|sdb)+`` are accepted.

---
features:
  - |
    A group with ``policy: HOST`` keeps its volumes as preallocated raw files
    in the directory that ``re`` names.
upgrade:
  - |
    From the first release: a ``HOST`` group in the groups file is no longer
    left out. It stays empty until you run ``group apply``, which marks its
    directory; nova-compute never does. If you do not want that, remove the
    group from the file.

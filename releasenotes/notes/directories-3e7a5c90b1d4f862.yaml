---
features:
  - |
    A group with ``policy: HOST`` keeps its volumes as preallocated raw files in
    the directory that ``re`` names. See "Directories" in the manual.
upgrade:
  - |
    A ``HOST`` group in the groups file is no longer left out. It stays empty
    until you run ``group apply``, which marks its directory; nova-compute never
    does. If you do not want that, remove the group from the file.

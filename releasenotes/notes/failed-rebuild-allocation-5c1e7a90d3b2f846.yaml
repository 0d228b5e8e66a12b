---
fixes:
  - |
    A rebuild that fails, or that is refused, no longer costs the server its
    allocation in placement. Nova freed it, so the server could not be moved,
    and its room was given out again. For a server to which that has happened,
    run ``nova-manage placement heal_allocations``.

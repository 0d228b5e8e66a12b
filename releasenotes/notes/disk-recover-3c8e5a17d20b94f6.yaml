---
features:
  - |
    A resize or migration that breaks off is finished or undone by the two
    hosts, with no operator. ``nova-serials doctor`` names each move that has
    not ended, and says why.
  - |
    ``nova-serials disk recover SERVER [--dry-run]`` ends a move whose other
    host is beyond repair. It shows what each host has and what would be lost,
    and asks first. It also removes what a failed move of an earlier release
    has left on a host.
upgrade:
  - |
    Before you upgrade, finish or undo each move that has broken off. This
    release recovers only the moves that it has recorded.
  - |
    To recover a live block migration, the two hosts may ask each other over
    Nova's SSH. It should work in both directions, even with no disk groups.

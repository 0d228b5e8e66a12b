"""The benchmarks that ``tools/bench`` runs, one in each file.

The file ``some_name.py`` is the benchmark ``some-name``. It has:

* a docstring. Its first line is for ``--list``, and the rest gives the method.
* ``measure(bench)``, which reports figures to a ``harness.figures.Bench``. It
  measures a peer in the same run, and ours and the peer's take turns.
* if it needs them, ``NEEDS = ('root', 'cloud')`` on one line. ``tools/bench``
  then uses sudo, or installs the services of the cloud rig.
* if it has long parts, their names in ``PARTS``, for ``--only``.
* if it has options of its own, ``add_options(parser)``.

Each benchmark has a process of its own, which has imported only the standard
library. So its first import may patch that with eventlet.
"""

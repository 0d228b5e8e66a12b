---
features:
  - |
    With the keys ``iops`` and ``bandwidth``, each disk of a local group gets
    the part of its drive's speed that it has of its room. The host's own work
    stays within what is left. ``group bench`` measures the drives, and prints
    the keys. ``volume list``, ``disk list`` and the metrics show each share.
    See "Tuning for steady latency" in the manual.
  - |
    With ``placement: spread``, a new or drained volume of a RAW group takes
    the drive with the most free room.
  - |
    The metric ``nova_serials_volume_info`` joins a volume to its server and
    its kernel device, so that the node exporter's figures can be read by
    server.
upgrade:
  - |
    Upgrade a host before its groups file gets ``iops``, ``bandwidth`` or
    ``placement``: the previous release refuses such a file. Its schedulers
    keep working.

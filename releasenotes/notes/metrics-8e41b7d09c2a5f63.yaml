---
features:
  - |
    ``nova-serials metrics`` describes a host's groups, drives, erases, mirrors
    and moves for Prometheus. It prints them, writes a file for the node
    exporter with ``--output``, or serves them with ``--listen``. Alert rules
    come with the package.
upgrade:
  - |
    From the first release: nova-serials needs the Python package
    prometheus-client.

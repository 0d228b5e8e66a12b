---
features:
  - |
    ``nova-serials metrics`` describes a host's groups, drives, erases, mirrors
    and moves for Prometheus. It prints them, writes a file for the node
    exporter with ``--output``, or serves them with ``--listen``. Alert rules
    come with the package.
upgrade:
  - |
    nova-serials now needs prometheus-client. Run ``nova-serials host install``
    again, to get the alert rules.

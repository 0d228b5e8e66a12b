---
features:
  - |
    New metrics and alerts cover the secrets, SMART's verdict, the wear of SSDs,
    and moves between hosts.
upgrade:
  - |
    Give Prometheus the new ``nova-serials.rules.yml``.

---
security:
  - |
    If nova-compute had made ``[replicas] state_path``, any local user could
    write there, and replace the host's records or its secret. nova-compute
    now corrects the modes when it starts. If untrusted users can log in to a
    host, check that every file in that directory belongs to root.

---
prelude: |
  Version 0.2.0 follows two releases that both print 0.1.0: the first, and the
  previous one. Only the previous one has the command ``nova-serials metrics``.
  The upgrade notes that begin with "From the first release" are for the step
  between those two. The manual's page on upgrading has today's steps in order.
upgrade:
  - |
    Upgrade to 0.2.0 from the previous release only. It does not run beside a
    host or a process of the first release. Bring every such host and
    controller to the previous release first, and restart its services. What
    any release has stored still opens.
  - |
    The script ``make-user-data`` is removed. ``nova-serials guest user-data
    --mount scratch:/scratch`` prints the same user data. A copy that ``host
    install`` put on a host stays there, even after ``host uninstall``, as
    ``/usr/local/share/nova-serials/guest/make-user-data``. Delete it: it no
    longer works.

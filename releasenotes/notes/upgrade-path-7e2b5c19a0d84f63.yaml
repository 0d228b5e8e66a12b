---
upgrade:
  - |
    This release does not run beside a host or a process of the first release.
    Upgrade in two steps. First bring every host and controller to the later of
    the two releases that print 0.1.0, which has the command ``nova-serials
    metrics``, and restart its services. Then install this release. What any
    release has stored still opens.
  - |
    The script ``make-user-data`` is removed. ``nova-serials guest user-data
    --mount scratch:/scratch`` prints the same user data. If ``host install``
    has left the script in ``/usr/local/share/nova-serials/guest``, delete it:
    it no longer works.

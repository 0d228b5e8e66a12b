"""An OpenStack cloud of real processes, with two compute hosts.

``deployment.Cloud`` is the way in. ``tools/cloud`` runs ``__main__``.
"""

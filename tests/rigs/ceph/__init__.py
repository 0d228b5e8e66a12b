"""A real Ceph, for any suite."""

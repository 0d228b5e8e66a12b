"""Groups on Ceph: one pool for each number of copies."""

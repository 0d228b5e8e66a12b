"""Opening a server's disks, for its guest and for copies."""

"""The driver's part for disks on groups."""

"""The LVM policy."""

"""Moving disks, with exactly one current copy at any time."""

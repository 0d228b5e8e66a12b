"""Finding, auditing and mending the disks of instances, without Nova."""

"""Finding, auditing and repairing the disks of instances, without Nova."""

"""Loop devices as drives, and their faults."""

"""Which drives and copies are this host's: its record, trust and losses."""

"""Disk groups: a host's drives sorted into named pools."""

"""Mirrored volumes: replica sets on Linux md RAID1."""

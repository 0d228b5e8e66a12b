"""Filling, formatting and copying the disks of a server."""

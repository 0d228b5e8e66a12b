"""Drives that join a group, leave it, or are lost to it."""

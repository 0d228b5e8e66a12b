"""Moves between hosts."""

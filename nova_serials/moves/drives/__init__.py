"""Moves between the drives of one host."""

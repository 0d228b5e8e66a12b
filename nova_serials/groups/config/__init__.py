"""The groups file."""

"""The RAW policy."""

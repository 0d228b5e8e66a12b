"""The driver's part for serials and device metadata."""

"""The code of our releases."""

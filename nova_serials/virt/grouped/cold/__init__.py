"""Cold migrations and resizes, and their recovery."""

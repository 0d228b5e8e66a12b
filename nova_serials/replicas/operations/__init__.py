"""Creating, scaling, repairing and checking mirrors."""

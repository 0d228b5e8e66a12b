"""Nova's services in one process."""

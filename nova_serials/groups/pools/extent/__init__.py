"""The extent pool, which places and zeroes volumes on the host's drives."""

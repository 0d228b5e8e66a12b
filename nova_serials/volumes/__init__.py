"""The one door to this host's volumes, the eraser, and the privsep gate."""

"""Extra specs, and the arithmetic of room. No I/O."""

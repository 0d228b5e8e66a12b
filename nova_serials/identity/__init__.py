"""Which serial a disk has, and what a guest sees of it. No I/O."""

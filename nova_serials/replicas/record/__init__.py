"""What is stored of a mirror, and finding it."""

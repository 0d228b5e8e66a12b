"""Block devices, and the tools that work on them."""

"""How each policy keeps volumes on its storage."""

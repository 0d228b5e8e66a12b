"""A full kernel in QEMU."""

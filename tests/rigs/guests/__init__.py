"""Real libvirt, QEMU and guests."""

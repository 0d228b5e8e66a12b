"""QEMU's tools, and the connection to libvirt."""

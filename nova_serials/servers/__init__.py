"""One server's disks on this host. Nothing here imports Nova."""

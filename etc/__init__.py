"""The files that hosts and guests need. See ``health/host_files.py``."""

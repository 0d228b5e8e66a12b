"""The HOST policy: a pool with no extents, whose volumes are files."""

"""Typed wrappers for the host's tools."""

"""Locks, and the check that a drive answers before we wait on it."""

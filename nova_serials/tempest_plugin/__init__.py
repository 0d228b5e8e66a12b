"""Tempest tests that check a cloud's serials from inside a guest."""

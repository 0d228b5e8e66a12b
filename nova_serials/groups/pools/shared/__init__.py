"""Pools that every host reaches, and the record that they keep."""

"""Stable serial numbers and disk groups for OpenStack Nova's local disks."""

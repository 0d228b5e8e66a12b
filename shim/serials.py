"""Installed as ``nova.virt.serials``: Nova loads drivers from nowhere else."""

from nova_serials.virt.driver import LibvirtDriver

__all__ = ['LibvirtDriver']

"""Sphinx configuration."""

project = 'nova-serials'
extensions = ['oslo_config.sphinxext', 'reno.sphinxext']
exclude_patterns = ['_build']

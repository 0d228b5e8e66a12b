"""The checks of ``nova-serials doctor``."""

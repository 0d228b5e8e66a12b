"""The Nova driver."""

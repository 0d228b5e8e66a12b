"""Live migrations, and their recovery."""

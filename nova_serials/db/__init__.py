"""Nova's cell databases: finding them, schema steps, uuid assignment."""

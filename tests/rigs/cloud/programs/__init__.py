"""Scripts that run on the control node, and import nothing from the tests."""

"""A fault at each state of a move.

``cases`` and ``faults`` are the two axes. ``rounds`` holds one server at each
state, and injects one fault for them all. ``subject`` checks one server.
"""

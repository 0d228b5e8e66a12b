"""A group's room: reserving, preparing, retiring and erasing volumes."""

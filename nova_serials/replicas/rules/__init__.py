"""What a mirror is, and what may happen to it next. Pure."""

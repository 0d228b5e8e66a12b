"""Reading the groups as they are now. Nothing here changes a drive."""

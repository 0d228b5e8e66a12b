"""What cold and live moves between hosts share."""

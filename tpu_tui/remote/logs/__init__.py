"""Workers' output as lines that are safe to show."""

"""One thin command for each action."""

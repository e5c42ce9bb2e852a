"""What each key does, from its dialog to its result."""

"""What the app knows. None of it needs a terminal."""

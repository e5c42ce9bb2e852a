"""Watching a TPU, and bringing it back."""

"""Reaching a worker and logging in to it."""

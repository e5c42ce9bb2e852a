"""Compute Engine, as far as TPUs need it. Callers hold the cloud's lock; `Console` takes it."""

"""What scripts and sidecars use: waiting, listing workers, and borrowing a TPU of the pool."""

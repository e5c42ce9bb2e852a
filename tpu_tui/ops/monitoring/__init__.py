"""Looking on: what each TPU is doing, what has happened, and what may still be asked for."""

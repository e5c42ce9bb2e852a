"""The Cloud TPU API, as the simulator serves it."""

"""Who holds which TPU: this machine's pool slots, and locks by name."""

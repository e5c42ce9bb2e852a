"""A terminal app and CLI for Google Cloud TPUs."""

__version__ = "0.1.0"

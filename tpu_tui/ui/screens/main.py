"""Moved."""

from tpu_tui.ui.main import MainScreen  # noqa: F401

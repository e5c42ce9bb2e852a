"""Moved."""

from tpu_tui.ui.panes.dock import Dock  # noqa: F401

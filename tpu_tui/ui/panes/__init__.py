"""The tabs under the table. Each is one class, listed in `dock.DOCK_PANES`."""

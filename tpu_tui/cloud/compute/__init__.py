"""TPUs in Compute Engine: single hosts, and slices, which are managed instance groups."""

"""Polling, per-zone freshness, selecting, filtering and sorting."""

"""Seeing a run through: a pure decision, an observer, and a controller that acts through jobs."""

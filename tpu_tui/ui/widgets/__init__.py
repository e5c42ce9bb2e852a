"""Widgets draw the values that they are given."""

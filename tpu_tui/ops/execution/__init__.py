"""Carrying out a plan's steps."""

"""Choosing a project's files, keeping a copy, and putting them on workers."""

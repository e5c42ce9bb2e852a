"""Simulated workers: SSH servers, disks and processes on this computer."""

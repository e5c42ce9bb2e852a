"""Moving files and ports between this machine and the workers."""

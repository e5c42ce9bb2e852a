"""The only code that speaks SSH: access, connections, file sync, runs, output and chips."""

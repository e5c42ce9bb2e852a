"""The agent that runs on workers. It is sent over SSH, never installed, and needs only Python 3.8."""

"""What is written down: plans, journals and saved specs."""

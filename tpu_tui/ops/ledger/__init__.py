"""Looking back at runs and their cost, and cancelling them. `runs/` is what sees one through."""

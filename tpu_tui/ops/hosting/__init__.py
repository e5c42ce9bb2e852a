"""Running jobs on a machine that stays up."""

"""What the chips and hosts are doing."""

"""From what the user asks for to a frozen plan. Planning reads the cloud, and changes nothing."""

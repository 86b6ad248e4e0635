"""From the launcher's variables to a mapped control block."""

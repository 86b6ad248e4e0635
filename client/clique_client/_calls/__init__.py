"""Calls as Python sees them: their description, checks and failures."""

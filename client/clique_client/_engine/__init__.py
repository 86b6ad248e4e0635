"""Joins a rank's session, its engines and the extension's call path."""

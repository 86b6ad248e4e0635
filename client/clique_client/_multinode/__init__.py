"""Communicators whose ranks have different daemons. `bootstrap.py` is the way in."""

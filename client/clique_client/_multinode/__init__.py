"""Communicators whose ranks have different daemons. `meeting.py` is the way in."""

"""Runs calls on GPU arrays. Start at `engine.py`."""

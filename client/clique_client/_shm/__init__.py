"""Calls on host arrays, through shared memory."""

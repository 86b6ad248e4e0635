"""The servers that put sockets around the daemon's state."""

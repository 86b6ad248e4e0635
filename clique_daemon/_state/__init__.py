"""The daemon's state and rules, as plain objects without sockets."""

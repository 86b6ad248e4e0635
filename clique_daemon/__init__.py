"""`cliqued`, which introduces a node's ranks to each other and watches them.

Its interfaces are the command and the `clique.v1` service. The modules here are internal.
"""

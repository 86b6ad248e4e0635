"""`clique doctor`: what this node can do, and how to mend what it cannot."""

"""What the daemon and its clients agree on.

The `clique.v1` gRPC service is a public interface. The Python modules around it are internal.
"""

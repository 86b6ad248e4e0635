"""What a process loads once, at its first GPU call."""

import contextlib
import importlib
import sys

from clique_client._core.errors import CliqueError
from clique_client._runtime import cuda_driver


def preload() -> None:
    """For a newcomer, before it asks for its place: a running job would wait for this otherwise.
    Only a process that already has a GPU library at work can be about to need it."""
    torch = sys.modules.get("torch")
    if "cupy" in sys.modules or (torch and torch.cuda.is_initialized()):
        with contextlib.suppress(CliqueError):  # a GPU call will say so
            cuda_driver()
            importlib.import_module("clique_client._gpu.engine")

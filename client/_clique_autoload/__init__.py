"""Tells torch.distributed of the "clique" backend. Every `import torch` runs this.

It is a package of its own because importing `clique_client` loads gRPC and the extension, which
takes time and can fail. That waits until a process group is made.
"""

import contextlib
import os
from typing import Any


def register() -> None:
    # An exception here would break `import torch`, also for programs that never use Clique.
    with contextlib.suppress(Exception):
        from torch.distributed import Backend

        Backend.register_backend("clique", _create, extended_api=True, devices=["cpu", "cuda"])
        if setting := os.environ.get("CLIQUE_REPLACE"):
            from _clique_autoload.replace import replace_backends

            replace_backends(setting)


def _create(settings: Any, options: object) -> Any:
    from clique_client._torch.group import create

    return create(settings, options)

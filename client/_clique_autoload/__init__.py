"""Tells torch.distributed of the "clique" backend. Every `import torch` runs this.

It is a package of its own because importing `clique_client` loads gRPC and the extension, which
takes time and can fail. That waits until a process group is made.
"""

import contextlib
import os
import sys
from typing import Any


def register() -> None:
    # An exception here would break `import torch`, also for programs that never use Clique.
    with contextlib.suppress(Exception):
        import torch
        from torch.distributed import Backend

        if torch.__version__ < "2.14.0a0":
            Backend.CLIQUE = _Name("clique")
        Backend.register_backend("clique", _create, extended_api=True, devices=["cpu", "cuda"])
        if setting := os.environ.get("CLIQUE_REPLACE"):
            from _clique_autoload.replace import replace_backends

            replace_backends(setting)


class _Name(str):
    """Before 2.14, `monitored_barrier` refuses any backend whose name is not "gloo"."""

    def __ne__(self, other: object) -> bool:
        caller = sys._getframe(1)
        is_torchs = caller.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        return not (self == other or (is_torchs and caller.f_code.co_name == "monitored_barrier"))

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def _create(request: Any, options: object) -> Any:
    from clique_client._torch.group import create

    return create(request, options, sys._getframe(1).f_locals)

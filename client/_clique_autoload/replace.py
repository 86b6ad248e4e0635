"""CLIQUE_REPLACE: groups that ask for "nccl" or "gloo", or for no backend, are Clique's."""

import functools
import inspect
import sys
from typing import Any

from torch.distributed import distributed_c10d as c10d

_REPLACEABLE = {"nccl", "gloo"}


def replace_backends(setting: str) -> None:
    """torch tests for its own backends' names before it looks at plugins, so this wraps the one
    function through which it makes groups. A bad setting raises there, not in `import torch`."""
    make = c10d._new_process_group_helper
    names = {name.strip() for name in setting.lower().split(",")}
    announce = functools.cache(_announce)

    @functools.wraps(make)
    def make_ours(*arguments: Any, **options: Any) -> Any:
        if not names <= _REPLACEABLE:
            raise ValueError(f"CLIQUE_REPLACE must be nccl, gloo or nccl,gloo: got {setting!r}")
        call = inspect.signature(make).bind(*arguments, **options)
        asked = call.arguments["backend"]
        if (ours := _in_place_of(str(asked).lower(), names)) is None:
            return make(*arguments, **options)
        call.arguments["backend"] = c10d.Backend(ours)
        group, store = make(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:
            _rename(group, store, asked, names)
            if not c10d.is_initialized() and group.rank() == 0:
                announce(",".join(sorted(names)))
        return group, store

    c10d._new_process_group_helper = make_ours


def _in_place_of(asked: str, names: set[str]) -> str | None:
    """In one such as "cpu:gloo,cuda:nccl", a backend that is not named stays."""
    parts = [part.rpartition(":")[::2] for part in asked.split(",")]
    kept = [f"{kind}:{name}" for kind, name in parts if name not in {*names, "undefined"}]
    if len(kept) == len(parts):
        return None
    replaced = [f"{kind}:clique" for kind, name in parts if name in names]
    return ",".join(kept + replaced) if kept else "clique"


def _rename(group: Any, store: Any, asked: Any, names: set[str]) -> None:
    """The program sees the name that it asked for."""
    config = c10d.BackendConfig(asked)
    by_device = config.get_device_backend_map()
    c10d._world.pg_map[group] = (asked, store)
    c10d._world.pg_backend_config[group] = str(config)
    # A replaced backend's before one that stays, and the GPU's before the CPU's.
    device = max(by_device, key=lambda kind: (by_device[kind] in names, kind == "cuda"))
    group.stand_for(str(by_device[device]), "," in asked)


def _announce(names: str) -> None:
    print(
        f"clique: CLIQUE_REPLACE is in force: Clique replaces {names}", file=sys.stderr, flush=True
    )

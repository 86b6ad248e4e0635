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
        wanted = {part.rpartition(":")[2] for part in str(asked).lower().split(",")}
        if not wanted & {*names, c10d.Backend.UNDEFINED}:
            return make(*arguments, **options)
        call.arguments["backend"] = c10d.Backend("clique")
        group, store = make(*call.args, **call.kwargs)
        if group in c10d._world.pg_map:
            _rename(group, store, asked)
            # torch would have a real NCCL group split itself from one that has a device.
            if "nccl" in names and (device := call.arguments.get("device_id")):
                group.bound_device_id = device
            if not c10d.is_initialized() and group.rank() == 0:
                announce(",".join(sorted(names)))
        return group, store

    c10d._new_process_group_helper = make_ours


def _rename(group: Any, store: Any, asked: Any) -> None:
    """The program sees the name that it asked for."""
    config = c10d.BackendConfig(asked)
    by_device = config.get_device_backend_map()
    c10d._world.pg_map[group] = (asked, store)
    c10d._world.pg_backend_config[group] = str(config)
    group.backend_name = str(by_device.get("cuda") or next(iter(by_device.values())))


def _announce(names: str) -> None:
    print(
        f"clique: CLIQUE_REPLACE is in force: Clique replaces {names}", file=sys.stderr, flush=True
    )

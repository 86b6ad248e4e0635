"""Groups such as "cpu:gloo,cuda:clique", in which another backend serves a device.

torch makes a group's backends in the order given, and stops at one that is a whole ProcessGroup, as
Clique's is. So those after it are made here.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from clique_client._core.errors import UnsupportedError


def other_backends(request: Any, options: Any, maker: Mapping[str, Any]) -> Any:
    """The plain ProcessGroup that torch had begun, with all the backends but Clique."""
    plain = maker["pg"]
    for kind, name in maker["backend_config"].get_device_backend_map().items():
        if name == "clique":
            continue
        if (device := torch.device(kind)) in plain._device_types:
            backend = plain._get_backend(device)
        else:
            backend = _make(name, dist.PrefixStore(kind, request.store), request, options, maker)
        register(plain, device, backend)
        plain._set_group_name(request.group_id)
    return plain


def register(group: Any, device: Any, backend: Any) -> None:
    kind = dist.Backend.backend_type_map.get(backend.name(), group.BackendType.CUSTOM)
    group._register_backend(device, kind, backend)
    group._set_default_backend(kind)


def _make(name: str, store: Any, request: Any, options: Any, maker: Mapping[str, Any]) -> Any:
    place = (store, request.group_rank, request.group_size)
    if name == "gloo":
        return c10d.ProcessGroupGloo(*place, request.timeout)
    if name != "nccl" or not dist.is_nccl_available():
        raise UnsupportedError(f"in {maker['backend']!r}, {name} must come before clique")
    if not isinstance(options, c10d.ProcessGroupNCCL.Options):
        options = c10d.ProcessGroupNCCL.Options()
    options._timeout, options.group_name = request.timeout, request.group_id
    options.global_ranks_in_group = ranks = request.global_ranks_in_group
    if maker["split_from"]:  # the ranks outside the group are taking part in that
        options.split_from = maker["split_from"]
        options.split_color = dist.distributed_c10d._process_group_color(ranks)
    return c10d.ProcessGroupNCCL(*place, options)

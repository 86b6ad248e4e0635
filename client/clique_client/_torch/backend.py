"""What torch gets when it asks a group for a device's backend: from 2.14 a `c10d.Backend`, and
before that, when Python cannot make one, an object that answers the same questions."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed import distributed_c10d

from clique_client._torch.member import Member
from clique_client._torch.methods import Methods
from clique_client._torch.untraced import untraced

IS_NATIVE: bool = torch.__version__ >= "2.14.0a0"


@untraced
class _Common(Methods):
    # Then batch_isend_irecv makes its calls one by one, which is all that coalescing would do.
    supports_coalescing = False
    supports_time_estimate = False
    supports_shrinking = True
    options = None

    def __init__(self, member: Member, make_group: Callable[[Member], Any]) -> None:
        self._member, self._make_group = member, make_group

    @property
    def supports_splitting(self) -> bool:
        """`split_group` works. But torch also asks so as to split a new NCCL group off this."""
        return sys._getframe(1).f_code.co_name != "_get_split_source"

    def eager_connect_single_device(self, device: Any) -> None:
        """It has connected already."""

    def shrink(self, excluded: Sequence[int], flags: int = 0, options: Any = None) -> Any:
        """Only the ranks that stay call it. torch then destroys the old group."""
        member = self._member
        if flags & distributed_c10d.SHRINK_ABORT:
            member.abort("its process group was shrunk")
        ranks = [rank for rank in range(member.size) if rank not in excluded]
        store = dist.PrefixStore(f"without {sorted(excluded)}", member.store)
        group = self._make_group(member.part(store, ranks, member.settings.with_options(options)))
        _hand_to_shrink_group(group)
        return group._backend

    _set_default_timeout = Methods.set_timeout


@untraced
class Backend(_Common, c10d.Backend):  # type: ignore[misc]
    def __init__(self, member: Member, make_group: Callable[[Member], Any]) -> None:
        c10d.Backend.__init__(self, member.rank, member.size)
        _Common.__init__(self, member, make_group)

    start_coalescing, end_coalescing = Methods._start_coalescing, Methods._end_coalescing


@untraced
class StandIn(_Common):
    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`_set_pg_timeout` passes over any backend that is neither Gloo nor NCCL."""
        return c10d.ProcessGroupGloo


def _hand_to_shrink_group(group: Any) -> None:
    """`shrink_group` would go on to put the backend in a plain group, for one device, under the
    type of Gloo or NCCL, to which C++ then casts it. So this takes that one step's place."""
    wrap = distributed_c10d._create_shrunk_process_group

    def once(backend: Any, ranks: Any, metadata: dict[str, Any], is_default: bool) -> Any:
        distributed_c10d._create_shrunk_process_group = wrap
        if backend is not group._backend:
            return wrap(backend, ranks, metadata, is_default)
        group.setGroupName(metadata["new_group_name"])
        group.setGroupDesc(f"{metadata['original_group_name']}:shrunk")
        return group

    distributed_c10d._create_shrunk_process_group = once

"""The ProcessGroup that programs hold.

On torch 2.14 a plain one could call the Backend. But it hands Python a wrapper of each work, whose
`is_completed` is always false and which has no source rank, and it doubles a small call's time.
"""

import dataclasses
import datetime
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from clique_client._communicator import Communicator
from clique_client._core.errors import UnsupportedError
from clique_client._torch import mixed
from clique_client._torch.backend import IS_NATIVE, Backend, StandIn
from clique_client._torch.member import Member, Settings
from clique_client._torch.methods import Methods
from clique_client._torch.untraced import untraced
from clique_client._torch.work import Finished

_DEVICES = [torch.device("cpu"), torch.device("cuda")]


def create(request: Any, options: object, maker: Mapping[str, Any]) -> "Group":
    """`maker` has the variables of torch's function that makes groups, which alone know the group's
    device and its other backends."""
    if not (options is None or isinstance(options, c10d.Backend.Options)):
        raise UnsupportedError(
            f"pg_options must be those of one of torch's backends: got {options!r}"
        )
    settings = Settings(
        request.timeout, device=maker["device_id"], names_devices="," in maker["backend"]
    )
    plain = mixed.other_backends(request, options, maker)
    place = (request.store, request.group_rank, request.group_size)
    member = Member(*place, settings.with_options(options), plain)
    if getattr(request, "enable_reconfigure", False):
        return Reconfigurable(member)
    return Group(member.join(request.store))


@untraced
class Group(Methods, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, member: Member) -> None:
        dist.ProcessGroup.__init__(self, member.rank, member.size)
        self._member = member
        self._backend = (Backend if IS_NATIVE else StandIn)(member, Group)
        self._name = self._description = ""
        self._splits = 0
        self.bound_device_id = member.settings.device
        for device in _DEVICES:  # for torch's operators, which C++ serves
            if self._is_for_others(device):
                mixed.register(self, device, member.plain._get_backend(device))
            elif IS_NATIVE:
                self._register_backend(device, self.BackendType.CUSTOM, self._backend)
                self._set_default_backend(self.BackendType.CUSTOM)

    @property
    def _comm(self) -> Communicator:
        """That of its CUDA calls."""
        return self._member.runners[-1].comm

    def stand_for(self, name: str, names_devices: bool) -> None:
        """The backend that the program asked for."""
        member = self._member
        member.settings = dataclasses.replace(
            member.settings, name=name, names_devices=names_devices
        )

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: datetime.timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "Group | None":
        """All ranks call it, each with the ranks of its own part."""
        member, plain = self._member, None
        self._splits += 1
        if member.plain._device_types:
            plain = member.plain.split_group(ranks, timeout, group_name=group_name)
        if member.rank not in ranks:
            return None
        store = dist.PrefixStore(f"split {self._splits} from {min(ranks)}", member.store)
        settings = dataclasses.replace(member.settings, timeout=timeout or member.settings.timeout)
        part = Group(member.part(store, ranks, settings.with_options(opts), plain))
        part._name, part._description = group_name or "", group_desc or ""
        return part

    def _get_backend(self, device: Any) -> Any:
        if self._is_for_others(device):
            return self._member.plain._get_backend(device)
        return self._backend

    @property
    def _device_types(self) -> list[Any]:
        return list(_DEVICES)

    def get_group_store(self) -> Any:
        return self._member.store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


@untraced
class Reconfigurable(Group):
    """A group whose ranks change. They meet in the store that each gave at its start."""

    supports_reconfigure = True

    def __init__(self, member: Member) -> None:
        super().__init__(member)
        self._handle = (
            f"{member.rank:08}:{secrets.token_hex(8)}"  # a set of them keeps the first order
        )

    def get_reconfigure_handle(self) -> str:
        return self._handle

    def reconfigure(self, options: Any) -> Finished:
        member, given = self._member, options.handles
        handles = sorted(given) if isinstance(given, set) else given
        if self._handle not in handles or len(set(handles)) < len(handles):
            raise ValueError(f"the handles must differ, and {self._handle} be one: got {handles}")
        member.abort("its process group was reconfigured")
        member.close()
        member.rank, member.size = handles.index(self._handle), len(handles)
        member.join(dist.PrefixStore(f"uuid {options.uuid}", member.store), options.timeout)
        return Finished(())

    def getRank(self) -> int:
        return self._member.rank

    def getSize(self) -> int:
        return self._member.size

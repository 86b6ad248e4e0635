"""Symmetric memory: allocations of which every rank has a copy, and can reach all the others."""

import contextlib
import dataclasses
import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._bootstrap.session import Session
from clique_client._bootstrap.side_by_side import map_side_by_side
from clique_client._calls import checks
from clique_client._calls.call import Call, RankInfo, digest
from clique_client._core import dtypes
from clique_client._core.errors import CliqueError
from clique_client._core.process_state import Finalizer
from clique_client._runtime.host import HOST
from clique_proto.layout import Collective, DType

_MOST_AXES = 32  # as in NumPy 1


class OutOfMemoryError(CliqueError, MemoryError):
    """Some rank could not allocate, so none has. The clique is still sound."""


def out_of_memory(nbytes: int, complaint: str) -> CliqueError:
    return OutOfMemoryError(f"out of memory for {nbytes} B on each rank: {complaint}")


@dataclass(frozen=True)
class Region:
    """Rank r's copy starts at base + r * stride."""

    id: int
    device: int | None
    base: int
    stride: int
    owner: object  # the memory stays mapped for as long as anything holds this


class _Mapping:
    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        Finalizer(self, cleanup.close)


class SymmetricHeap:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.regions: dict[int, Region] = {}

    def nbytes(self) -> int:
        return sum(region.stride for region in self.regions.values())

    def find(self, view: View) -> Region | None:
        """The region in whose copy on this rank the array lies."""
        low, high = view.extent()
        for region in tuple(self.regions.values()):
            own = region.base + self._session.rank * region.stride
            if region.device == view.device and own <= low and high <= own + region.stride:
                return region
        return None

    def add(self, region: Region | CliqueError) -> Region | CliqueError:
        """Part of a call, as `drop` is, so that all ranks have the same regions in every call.

        An error passes through, to be raised after the call: it leaves the clique sound.
        """
        if isinstance(region, Region):
            self.regions[region.id] = region
            self._session.usage.symmetric_bytes = self.nbytes()
            if region.device is None:
                self._session.member.add_region(region.id, region.base, region.stride)
        return region

    def drop(self, region: Region) -> None:
        self._session.exchange(b"")
        self._session.member.drop_region(region.id)
        self.regions.pop(region.id, None)
        self._session.usage.symmetric_bytes = self.nbytes()

    def allocate_on_host(self, number: int, nbytes: int) -> Region | CliqueError:
        """Part of a call."""
        session = self._session
        stride = -(-max(nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        total, room = session.size * stride, _available_bytes()
        # Taking pages that are not there would not fail: the kernel would kill some process.
        complaint = (
            f"all ranks need {total} B, and {room} B are available" if total > room else None
        )

        def populate(base: int) -> None:
            HOST.populate(base + session.rank * stride, stride)

        with contextlib.ExitStack() as cleanup:
            base = session.first_complaint(complaint) or map_side_by_side(
                session, HOST, stride, cleanup, populate
            )
            if isinstance(base, str):
                return out_of_memory(nbytes, base)
            return Region(number, None, base, stride, _Mapping(cleanup.pop_all()))

    def array(self, region: Region, shape: tuple[int, ...], dtype: dtypes.NumpyType) -> Any:
        own = region.base + self._session.rank * region.stride
        return View(region.owner, own, shape, None, dtype, True, region.device).wrap()

    def peer(self, x: object, rank: object) -> Any:
        view = _arrays.view(x)
        distance = checks.rank("rank", rank, self._session.size) - self._session.rank
        region = self.region_of(view)
        address = view.address + distance * region.stride if view.address else 0
        theirs = dataclasses.replace(view, owner=region.owner, address=address)
        return _arrays.like(x, theirs.wrap())

    def region_of(self, view: View) -> Region:
        if region := self.find(view):
            return region
        raise ValueError(
            "x is not in this rank's symmetric memory: it is not from this communicator's "
            "empty(), or has been freed"
        )


def describe_empty(
    who: RankInfo, shape: Any, dtype: object, device: object
) -> tuple[Call, tuple[int, ...], dtypes.NumpyType]:
    lengths = tuple(checks.lengths("shape", shape if hasattr(shape, "__iter__") else (shape,)))
    element = dtypes.to_dtype(dtype)
    if element.shape or not element.itemsize:
        raise TypeError(f"dtype must be that of one element of a fixed size, got {element}")
    if len(lengths) > _MOST_AXES:
        raise ValueError(f"shape must have at most {_MOST_AXES} axes, got {len(lengths)}")
    if math.prod(filter(None, lengths)) * element.itemsize * who.size >= 2**62:
        raise ValueError(f"an array of shape {lengths} is too large for any machine")
    count = math.prod(lengths)
    call = Call(Collective.EMPTY, checks.device(device), dtypes.code_of(element), count=count)
    call.digest = digest(str(element)) if call.dtype is DType.OTHER else 0
    call.sends = (count * element.itemsize,)
    return call, lengths, element


def _available_bytes() -> int:
    machine = _figures("/proc/meminfo")
    room = (machine["MemAvailable:"] + machine["SwapFree:"]) * 1024
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        container = _figures("/sys/fs/cgroup/memory.stat")
    except (OSError, ValueError):  # no container, or no limit
        return room
    return min(room, limit - container["anon"] - container["shmem"])


def _figures(path: str) -> dict[str, int]:
    lines = map(str.split, Path(path).read_text().splitlines())
    return {name: int(value) for name, value, *_ in lines}

"""What the algorithms need of the place where a call's arrays are. They see flat tensors."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clique_client._arrays import View
from clique_client._calls.call import Call
from clique_client._core.dtypes import has_gaps
from clique_client._multinode.gloo import Link, Parts
from clique_kernels import _host
from clique_proto.layout import DType, Op

_FASTEST = _host.instruction_sets()[0]


class HostMemory:
    device = torch.device("cpu")
    stream = 0
    overlaps = True  # whether data moves while the caller does something else

    def __init__(self, link: Link) -> None:
        self._link = link
        self._scratch: dict[str, Tensor] = {}

    def mark(self, call: Call, stream: int) -> Callable[[], None]:
        """In the caller's thread. The function waits until the call's arrays are ready."""
        return lambda: None

    def working(self) -> contextlib.AbstractContextManager[None]:
        """The work that is started in the block has ended after it."""
        return contextlib.nullcontext()

    def prepare(self) -> None:
        """Part of every collective on this memory."""

    def exchange(self, sends: Parts, receives: Parts) -> None:
        self._link.exchange(sends, receives)

    def expect(self, receives: Parts, is_pipelined: bool) -> Callable[[Parts], Callable[[], None]]:
        """An exchange in three steps. The result begins its sends, and theirs waits for it all."""
        link, received = self._link, self._link.start("recv", receives)

        def send(sends: Parts) -> Callable[[], None]:
            sent = link.send_aside(sends) if is_pipelined else link.start("send", sends)

            def wait() -> None:
                received()
                sent()

            return wait

        return send

    def scratch(self, purpose: str, count: int, dtype: Any) -> Tensor:
        """Good until the next request for this purpose. New pages would each cost a fault."""
        nbytes = count * dtype.itemsize
        if purpose not in self._scratch or self._scratch[purpose].numel() < nbytes:
            self._scratch[purpose] = torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return self._scratch[purpose][:nbytes].view(dtype)

    def in_place(self, view: View) -> Tensor | None:
        """The array's own bytes, if they are in order and aligned."""
        if not view.nbytes:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        return self._wrap(view) if self.is_plain(view) else None

    def is_plain(self, view: View) -> bool:
        aligned = view.address % math.gcd(view.dtype.itemsize, 8) == 0
        return view.strides is None and aligned and not has_gaps(view.dtype)

    def read(self, view: View) -> Tensor:
        """An array's bytes in order: the array itself if they lie so, or else a copy."""
        if (packed := self.in_place(view)) is None:
            packed = torch.empty(view.nbytes, dtype=torch.uint8, device=self.device)
            self._copy(view, packed, False)
        return packed

    @contextlib.contextmanager
    def writing(self, view: View | None) -> Iterator[Tensor]:
        """Bytes that are the array's after the block."""
        if view and (direct := self.in_place(view)) is not None:
            yield direct
            return
        packed = torch.empty(view.nbytes if view else 0, dtype=torch.uint8, device=self.device)
        yield packed
        if view:
            self._copy(view, packed, True)

    def combine(self, sources: Sequence[Tensor], target: Tensor, dtype: DType, op: Op) -> None:
        """In their order, with the loops of a node's own calls."""
        addresses = [each.data_ptr() for each in sources]
        _host.reduce_with(_FASTEST, dtype, op, addresses, target.data_ptr(), target.nbytes)

    def fill(self, view: View, pattern: bytes) -> None:
        """A contiguous array, with the pattern again and again."""
        x, row = (
            self._wrap(view),
            torch.tensor(list(pattern), dtype=torch.uint8, device=self.device),
        )
        whole = len(x) - len(x) % len(row)
        x[:whole].view(-1, len(row)).copy_(row)
        x[whole:].copy_(row[: len(x) - whole])
        x[:1].cpu()  # waits for a GPU

    def close(self) -> None:
        self._scratch.clear()

    def _wrap(self, view: View) -> Tensor:
        return torch.from_numpy(np.asarray(as_bytes(view, "__array_interface__")))

    def _copy(self, view: View, packed: Tensor, unpack: bool) -> None:
        array = view.numpy()
        flat = packed.numpy().view(array.dtype).reshape(array.shape)
        view.unpack(flat) if unpack else np.copyto(flat, array)


def as_bytes(view: View, protocol: str) -> SimpleNamespace:
    """A contiguous array's bytes. They are called writable because torch has no other kind."""
    interface = {"version": 3, "data": (view.address, False), "shape": (view.nbytes,)}
    return SimpleNamespace(owner=view.owner, **{protocol: interface | {"typestr": "|u1"}})

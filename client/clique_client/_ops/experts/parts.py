"""What the host's and the GPU's sides of an exchange have in common."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from clique_client._arrays import View
from clique_client._bootstrap.session import Session
from clique_client._core import dtypes
from clique_kernels import exchange
from clique_kernels._host import Halted
from clique_proto.layout import Failure

_NAME = struct.Struct("q")


class Buffers(NamedTuple):
    name: int  # the same on all ranks: the call that made them
    argument: bytes  # the `Exchange` of exchange.cuh
    owner: object


@dataclass(slots=True)
class Routing:
    """What a dispatch leaves for the combines that answer it."""

    rows: View  # for every choice of every rank, where it went
    tokens: int
    name: int = -1  # the same on all ranks: the dispatch's call


class Outputs(NamedTuple):
    tokens: View
    scales: View | None
    counts: View
    routing: Routing

    def pack(self, x: int) -> bytes:
        scales = self.scales.address if self.scales else 0
        arrays = (x, self.tokens.address, scales, self.counts.address, self.routing.rows.address)
        return exchange.DISPATCH.pack(*arrays, self.routing.tokens)


def pack_matrix(view: View) -> bytes:
    strides = view.strides or (view.shape[1] * view.dtype.itemsize, view.dtype.itemsize)
    return exchange.MATRIX.pack(view.address, *strides, dtypes.code_of(view.dtype))


def agree(session: Session, name: int, what: str) -> None:
    """A call's first step. It compares what a signature cannot hold, since that is made before the
    calls ahead of it have run."""
    names = session.exchange(_NAME.pack(name))
    for rank, theirs in enumerate(names):
        if theirs != names[0]:
            text = f"ranks 0 and {rank} used different {what}"
            session.member.fail(Failure.MISMATCH, 1 << rank, session.member.signature(), text)
            raise Halted

"""An exchange's calls on host arrays."""

import math
import mmap
from collections import deque

import numpy as np

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._arrays.blank import blank, packed
from clique_client._bootstrap.session import Session
from clique_client._bootstrap.symmetric_heap import SymmetricHeap
from clique_client._core.dtypes import NumpyType
from clique_client._core.process_state import Finalizer
from clique_client._ops.experts.parts import Buffers, Outputs, Routing, agree, pack_matrix
from clique_client._runtime.host import address_of
from clique_kernels import _host, exchange
from clique_kernels.exchange import Layout


class _Loan:
    def __init__(self, memory: mmap.mmap) -> None:
        self.memory = memory


class OnHost:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buffers: Buffers | None = None
        self._spare: deque[mmap.mmap] = deque(maxlen=2)

    def blank_tokens(self, x: View, shape: tuple[int, ...], dtype: NumpyType) -> View:
        """Few of these rows are ever written, but taking fresh pages for them would cost more than
        the exchange. So memory is used again once the caller has dropped all views of it."""
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = mmap.mmap(-1, 2 * math.prod(shape), mmap.MAP_PRIVATE)
        loan = _Loan(memory)
        Finalizer(loan, self._spare.append, memory)
        array = View(loan, address_of(memory), shape, None, dtype).wrap()
        return _arrays.view(_arrays.like(blank(x, (0,), dtype).owner, array))

    def check(self, ids: View, outputs: Outputs) -> None:
        if fault := _host.find_fault(self._layout.pack(0, 0) + pack_matrix(ids) + outputs.pack(0)):
            raise ValueError(fault)

    def dispatch(self, session: Session, x: View, ids: View, outputs: Outputs, number: int) -> None:
        agree(session, self._buffers.name if self._buffers else -1, "exchanges")
        buffers = self._buffers = self._buffers or self._allocate(session, number)
        outputs.routing.name, x = number, packed(x)
        argument = buffers.argument + pack_matrix(ids) + outputs.pack(x.address)
        _host.post_tokens(argument)
        session.exchange(b"")
        _host.collect(argument)

    def combine(
        self,
        session: Session,
        y: View,
        weights: View,
        routing: Routing,
        out: View,
        codec: int,
        number: int,
    ) -> None:
        agree(session, routing.name, "dispatches")
        assert self._buffers
        y, weights = packed(y), _arrays.view(weights.wrap().astype(np.float32))
        arrays = (y.address, routing.rows.address, out.address)
        rest = exchange.COMBINE.pack(*arrays, routing.tokens, codec)
        argument = self._buffers.argument + pack_matrix(weights) + rest
        _host.post_answers(argument, session.member.tally)
        session.exchange(b"")
        _host.weigh(argument)

    def _allocate(self, session: Session, number: int) -> Buffers:
        region = SymmetricHeap(session).allocate_on_host(number, self._layout.nbytes)
        if isinstance(region, Exception):
            raise region
        return Buffers(number, self._layout.pack(region.base, region.stride), region.owner)

"""Queues an exchange's kernels. Each rank runs its own, and they touch no peer's arrays."""

import contextlib

from clique_client._arrays import View
from clique_client._bootstrap.side_by_side import map_side_by_side
from clique_client._bootstrap.symmetric_heap import out_of_memory
from clique_client._gpu import frees
from clique_client._gpu.launch_context import LaunchContext
from clique_client._gpu.pinning import pin
from clique_client._ops.experts.parts import Buffers, Outputs, Routing, pack_matrix
from clique_client._runtime.host import address_of
from clique_kernels import exchange, shapes
from clique_kernels.exchange import Layout


class OnGpu:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._buffers: Buffers | None = None

    @property
    def name(self) -> int:
        """The sequence number of the exchange's first dispatch, or 0 before that."""
        return self._buffers.name if self._buffers else 0

    def dispatch(self, x: View, ids: View, outputs: Outputs, context: LaunchContext) -> None:
        layout = self._layout
        buffers = self._buffers = self._buffers or self._allocate(context)
        context.held.append(buffers.owner)
        outputs.routing.name = context.comm.seq
        for view in (ids, outputs.counts, outputs.routing.rows):
            context.use(view)
        for view in filter(None, (outputs.tokens, outputs.scales)):
            context.use(view, large=True)
        argument = buffers.argument + pack_matrix(ids) + outputs.pack(context.contiguous(x))
        context.log()
        context.launch("post_tokens", layout.max_tokens, argument)
        context.barrier()
        context.launch("route", layout.local_experts, argument)
        context.launch("collect", layout.all_tokens, argument)

    def combine(
        self,
        y: View,
        weights: View,
        routing: Routing,
        out: View,
        codec: int,
        context: LaunchContext,
    ) -> None:
        layout = self._layout
        assert self._buffers
        context.held += (self._buffers.owner, routing.rows.owner)
        context.use(weights)
        context.use(y, large=True)
        arrays = (context.contiguous(y), routing.rows.address, out.address)
        rest = exchange.COMBINE.pack(*arrays, routing.tokens, codec)
        argument = self._buffers.argument + pack_matrix(weights) + rest
        context.log()
        context.launch("post_answers", layout.all_tokens * layout.top_k, argument)
        context.barrier()
        teams = max(routing.tokens * layout.groups, 1)
        context.launch("weigh", -(-teams // shapes.CODEC_TEAMS), argument)

    def _allocate(self, context: LaunchContext) -> Buffers:
        """In GPU memory; or in host memory, where the ranks cannot reach each other's GPUs."""
        session, runtime, nbytes = context.session, context.runtime, self._layout.nbytes
        with contextlib.ExitStack() as cleanup:
            if context.spaces.fallback:
                stride = nbytes
                memory = session.share_memory(session.size * stride)
                cleanup.callback(memory.close)
                base = pin(runtime, address_of(memory), len(memory), cleanup)
            else:
                stride = -(-nbytes // runtime.granularity()) * runtime.granularity()
                mapped = map_side_by_side(session, runtime, stride, cleanup)
                if isinstance(mapped, str):
                    raise out_of_memory(nbytes, mapped)
                base = mapped
            # Not on the call's stream: a graph would clear the header at every replay.
            stream = runtime.create_stream()
            try:
                runtime.fill(base + session.rank * stride, 0, exchange.HEADER_BYTES // 4, stream)
                runtime.synchronize_stream(stream)
            finally:
                runtime.destroy_stream(stream)
            session.exchange(b"")
            lifetime = frees.Lifetime(runtime, cleanup.pop_all())
        return Buffers(context.comm.seq, self._layout.pack(base, stride), lifetime)

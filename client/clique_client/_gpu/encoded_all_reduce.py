"""Queues an all-reduce with a codec. The encoded data is in the ranks' staging, so no rank needs
to reach another's arrays."""

import functools
import struct

from clique_client._arrays import View
from clique_client._calls import codec_options
from clique_client._calls.call import Procedure
from clique_client._gpu.launch_context import LaunchContext
from clique_kernels import compiler, shapes
from clique_proto.layout import Op

_ROUND = struct.Struct("4Q3If")  # as in encoded_all_reduce.cu
_SLOT_BYTES = 2 * shapes.GROUP


def procedure(source: View, target: View, op: Op, codec: int) -> Procedure:
    return Procedure(
        compiler.ENCODED_ALL_REDUCE, functools.partial(_run, source, target, op, codec)
    )


def _run(source: View, target: View, op: Op, codec: int, context: LaunchContext) -> None:
    comm, spaces = context.comm, context.spaces
    slots = spaces.staging(comm.rank)
    width = spaces.staging_bytes // (_SLOT_BYTES + codec_options.META_BYTES) * _SLOT_BYTES
    place = (spaces.staging(0) - spaces.base, width)
    divisor = comm.size if op is Op.AVG else 1
    workers = comm.size if context.spins else 1

    def launch(name: str, array: int, nbytes: int, part: int = 0, parts: int = 1) -> None:
        groups = -(-nbytes // _SLOT_BYTES)
        first, end = groups * part // parts, groups * (part + 1) // parts
        if first < end:
            blocks = min(
                -(-(end - first) // shapes.CODEC_TEAMS), 16 * context.runtime.multiprocessors
            )
            context.launch(
                name, blocks, _ROUND.pack(array, nbytes, *place, first, end, codec, divisor)
            )

    context.log()
    if not source.nbytes:
        context.barrier()
    for start in range(0, source.nbytes, width):
        nbytes = min(source.nbytes - start, width)
        # A strided array is packed into the slots, and encoded where it lies.
        if source.strides is not None:
            context.copy(source, start, nbytes, slots, False)
        launch("contribute", slots if source.strides else source.address + start, nbytes)
        context.enter()
        if comm.rank < workers:
            launch("add_up", 0, nbytes, comm.rank, workers)
        context.leave()
        launch("deliver", slots if target.strides else target.address + start, nbytes)
        if target.strides is not None:
            context.copy(target, start, nbytes, slots, True)

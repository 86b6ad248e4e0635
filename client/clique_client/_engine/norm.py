"""What `calls/norm.cpp` leaves to Python."""

from collections.abc import Callable

import numpy as np

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._arrays.blank import blank, e4m3_type
from clique_client._calls import checks
from clique_client._gpu.markers import follow_producer
from clique_client._runtime import cuda_driver
from clique_kernels import compiler
from clique_kernels._host import Norm
from clique_proto.layout import DType


def fp8_result(x: View, out: object) -> tuple[object, ...]:
    """The values and the scales: those that `out` has, or else new ones."""
    wanted = ((x.shape, e4m3_type(x)), ((*x.shape[:-1], 1), np.dtype(np.float32)))
    if not isinstance(out, tuple):
        return tuple(blank(x, *each).owner for each in wanted)
    if len(out) != 2:
        raise ValueError(f"out must be an array or a pair of values and scales, got {len(out)}")
    for index, (view, (shape, dtype)) in enumerate(
        zip(map(_arrays.view, out), wanted, strict=True)
    ):
        if view.dtype != dtype:
            raise TypeError(f"out[{index}] has type {view.dtype}, but must have {dtype}")
        if view.shape != shape:
            raise ValueError(f"out[{index}] has shape {view.shape}, but must have {shape}")
        checks.writable(view, f"out[{index}]")
    return out


def after_the_sum(norm: Norm, device: int | None, dtype: DType) -> Callable[[int], None]:
    if device is None:
        return lambda _: norm.run_on_host()

    def queue(stream: int) -> None:
        runtime = cuda_driver().runtime(device)
        with runtime.selected():
            kernel = runtime.load(compiler.norm(dtype)).functions["norm_rows"]
            strided = runtime.common_kernels().functions["strided"]
            for producer in norm.producers:
                follow_producer(runtime, stream, producer)
            norm.queue(runtime.native(), kernel, strided, stream)

    return queue

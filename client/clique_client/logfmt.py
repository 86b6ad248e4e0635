"""LogFMT-10: a lossy wire format for bfloat16, with a sign and a 9-bit logarithmic code a value.

`encode` and `decode` work where the array is, and return the kind of array that they were
given. On the GPU they run on its library's current stream and wait for it, since a message's
length depends on the data.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from clique_client import _arrays, _checks, _codec
from clique_client._arrays.blank import blank, packed
from clique_client._codec import LogFMT10
from clique_client._gpu import codec as on_gpu
from clique_client._numbers import name_of
from clique_kernels import _host
from clique_kernels.shapes import GROUP

__all__ = ["LogFMT10", "ddp_hook", "decode", "encode"]

_FASTEST = ""  # as the name of an instruction set: the best that this CPU has


def encode(x: Any, limit: float = math.inf) -> Any:
    """The message, as uint8, for bfloat16 values of any shape, taken in row-major order."""
    codec, values = _codec.code(LogFMT10(limit)), _arrays.view(x)
    if name_of(values.dtype) != "bfloat16":
        raise TypeError(f"x must be bfloat16, got {values.dtype}")
    wire = blank(values, (_codec.longest_message(values.count),), np.dtype(np.uint8))
    if values.device is not None:
        length = on_gpu.encode(values, codec, wire)
    else:
        values = packed(values)
        length = _host.encode(_FASTEST, values.address, values.count, codec, wire.address)
    array: Any = wire.owner
    return array[:length]


def decode(wire: Any, count: int, limit: float = math.inf) -> Any:
    """The `count` values of a message, as float32. `limit` must be the one it was made with."""
    codec, message = _codec.code(LogFMT10(limit)), _arrays.view(wire)
    if message.dtype != np.uint8:
        raise TypeError(f"wire must be uint8, got {message.dtype}")
    if (count := _checks.integer("count", count)) < 0:
        raise ValueError(f"count must not be negative, got {count}")
    longest = _codec.longest_message(count)
    shortest = longest - count // GROUP * _codec.SAVED_BYTES
    if not shortest <= message.nbytes <= longest:
        raise ValueError(
            f"the message has {message.nbytes} B, but {count} values take {shortest} to {longest} B"
        )
    values = blank(message, (count,), np.dtype(np.float32))
    if message.device is not None:
        length = on_gpu.decode(message, codec, values)
    else:
        message = packed(message)
        if (length := _host.measure(message.address, count, codec)) == message.nbytes:
            _host.decode(_FASTEST, message.address, count, codec, values.address)
    if length != message.nbytes:
        raise ValueError(
            f"the message has {message.nbytes} B, but its metadata says {length} B: "
            "it is damaged, or was made with another count or limit"
        )
    return values.owner


def ddp_hook(codec: str | LogFMT10 = "logfmt10") -> Callable[[Any, Any], Any]:
    """A hook for `DistributedDataParallel.register_comm_hook` that averages gradients as bfloat16
    with the codec. Its state is a `Communicator`, a process group with the clique backend, or None
    for the default group."""
    from clique_client._torch import ddp_hook

    return ddp_hook.make(_codec.parse(codec))

"""LogFMT-10 messages, outside any collective."""

import math
from typing import Any

import numpy as np

from clique_client import _arrays
from clique_client._arrays.blank import blank, packed
from clique_client._calls import checks, codec_options
from clique_client._calls.codec_options import LogFMT10
from clique_client._core.dtypes import name_of
from clique_client._gpu import codec as on_gpu
from clique_kernels import _host
from clique_kernels.shapes import GROUP

_FASTEST = ""  # as the name of an instruction set: the best that this CPU has


def encode(x: Any, limit: float = math.inf) -> Any:
    """The message, as uint8, for bfloat16 values of any shape, taken in row-major order."""
    codec, values = codec_options.code(LogFMT10(limit)), _arrays.view(x)
    if name_of(values.dtype) != "bfloat16":
        raise TypeError(f"x must be bfloat16, got {values.dtype}")
    wire = blank(values, (codec_options.longest_message(values.count),), np.dtype(np.uint8))
    if values.device is not None:
        length = on_gpu.encode(values, codec, wire)
    else:
        values = packed(values)
        length = _host.encode(_FASTEST, values.address, values.count, codec, wire.address)
    array: Any = wire.owner
    return array[:length]


def decode(wire: Any, count: int, limit: float = math.inf) -> Any:
    """The `count` values of a message, as float32. `limit` must be the one it was made with."""
    codec, message = codec_options.code(LogFMT10(limit)), _arrays.view(wire)
    if message.dtype != np.uint8:
        raise TypeError(f"wire must be uint8, got {message.dtype}")
    if (count := checks.integer("count", count)) < 0:
        raise ValueError(f"count must not be negative, got {count}")
    longest = codec_options.longest_message(count)
    shortest = longest - count // GROUP * codec_options.SAVED_BYTES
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

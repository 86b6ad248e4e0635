"""What a `codec=` argument means, and what `stats` says of it."""

import math
import numbers
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from clique_client._arrays import View
from clique_client._core.dtypes import name_of
from clique_kernels._host import Tally
from clique_kernels.shapes import GROUP

META_BYTES = 4
SAVED_BYTES = 96  # by casting a group
_NAME = "logfmt10"
_IN_USE = 0x8000
_INFINITY = 0x7F80


@dataclass(frozen=True)
class LogFMT10:
    """The 10-bit wire format. A group is sent raw unless its largest magnitude is under `limit`."""

    limit: float = math.inf

    def __post_init__(self) -> None:
        if isinstance(self.limit, bool) or not isinstance(self.limit, numbers.Real):
            raise TypeError(f"limit must be a number, got {self.limit!r}")
        if not self.limit >= 0:
            raise ValueError(f"limit must not be negative or NaN, got {self.limit!r}")


def parse(codec: object) -> LogFMT10 | None:
    if codec is None or isinstance(codec, LogFMT10):
        return codec
    if not isinstance(codec, str):
        raise TypeError(f"codec must be {_NAME!r}, a LogFMT10 or None, got {codec!r}")
    if codec != _NAME:
        raise ValueError(f"unknown codec {codec!r}: the only one is {_NAME!r}")
    return LogFMT10()


def code(codec: LogFMT10 | None) -> int:
    """What signatures and kernels know of a codec: 0 for none, or else a flag and the bits of the
    smallest bfloat16 that is not under the limit."""
    if codec is None:
        return 0
    if codec.limit > _bfloat16(_INFINITY - 1):
        return _IN_USE | _INFINITY
    limit = abs(float(codec.limit))
    below = int.from_bytes(struct.pack(">f", limit)[:2])
    return _IN_USE | (below + (_bfloat16(below) < limit))


def describe(code: int) -> str:
    limit = _bfloat16(code & ~_IN_USE)
    return f"codec {_NAME}" + ("" if limit == math.inf else f" with limit {limit:g}")


def check_reduction(view: View, op: object) -> None:
    if name_of(view.dtype) != "bfloat16":
        raise TypeError(f"the codec {_NAME} takes bfloat16, got {view.dtype}")
    if op not in ("sum", "avg"):
        raise ValueError(f"the codec {_NAME} takes the ops sum and avg, got {op!r}")


def longest_message(count: int) -> int:
    return count // GROUP * META_BYTES + 2 * count


class Counts(NamedTuple):
    """What a rank has encoded of its own data, as in a `Tally`."""

    bytes: int = 0
    groups: int = 0
    cast_groups: int = 0


def stats(on_host: Tally, on_gpu: Counts | None) -> dict[str, Any]:
    on_gpu = on_gpu or Counts()
    groups, cast = on_host.groups + on_gpu.groups, on_host.cast_groups + on_gpu.cast_groups
    return {
        "codec_bytes": on_host.bytes + on_gpu.bytes,
        "codec_groups": groups,
        "codec_cast_groups": cast,
        "codec_cast_share": cast / max(groups, 1),
    }


def _bfloat16(bits: int) -> float:
    return float(struct.unpack(">f", (bits << 16).to_bytes(4))[0])

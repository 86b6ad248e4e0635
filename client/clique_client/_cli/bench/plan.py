"""What a sweep consists of: collectives, types, ops and sizes."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Self

from clique_client._cli.sizes import format_size

ROOT = 0
NO_OP = "none"


@dataclasses.dataclass(frozen=True)
class Traits:
    """A collective's conventions, which are those of nccl-tests."""

    bus_factor: Callable[[int], float]
    """Turns algorithm bandwidth into bus bandwidth, for a number of ranks."""
    reduces: bool = False
    rooted: bool = False
    in_pieces: bool = False
    """Whether a message has one piece for each rank. Its size is then that of them all."""


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


COLLECTIVES = {
    "all_reduce": Traits(lambda ranks: 2 * _others(ranks), reduces=True),
    "reduce": Traits(lambda _: 1, reduces=True, rooted=True),
    "broadcast": Traits(lambda _: 1, rooted=True),
    "all_gather": Traits(_others, in_pieces=True),
    "reduce_scatter": Traits(_others, reduces=True, in_pieces=True),
    "all_to_all": Traits(_others, in_pieces=True),
    "gather": Traits(_others, rooted=True, in_pieces=True),
    "scatter": Traits(_others, rooted=True, in_pieces=True),
    "sendrecv": Traits(lambda _: 1),
}

_FLOAT_OPS = ("sum", "prod", "min", "max", "avg")
_INTEGER_OPS = ("sum", "prod", "min", "max", "and", "or", "xor")
_OPS = tuple(dict.fromkeys(_FLOAT_OPS + _INTEGER_OPS))
# Bytes in an element, and the ops that the type takes.
_TYPES: dict[str, tuple[int, tuple[str, ...]]] = {
    **{f"float{bits}": (bits // 8, _FLOAT_OPS) for bits in (16, 32, 64)},
    "bfloat16": (2, _FLOAT_OPS),
    **{f"int{bits}": (bits // 8, _INTEGER_OPS) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (bits // 8, _INTEGER_OPS) for bits in (8, 16, 32, 64)},
    "bool": (1, _INTEGER_OPS),
    **{f"complex{bits}": (bits // 8, ("sum", "avg")) for bits in (64, 128)},
}
_NCCL_TYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64"}


@dataclasses.dataclass(frozen=True)
class Series:
    """The rows of one type and op."""

    dtype: str
    op: str
    counts: list[int]


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that a rank needs to know. It travels to the ranks as one argument."""

    collective: str
    device: str
    series: list[Series]
    iterations: int
    warmup: int
    graph: bool
    as_json: bool

    def encode(self) -> str:
        """The plan as text for `decode`."""
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> Self:
        """The plan that `encode` wrote."""
        fields = json.loads(text)
        return cls(**fields | {"series": [Series(**series) for series in fields["series"]]})


def check_collective(name: str) -> None:
    """Raise `ValueError` unless the collective can be measured."""
    if name not in COLLECTIVES:
        raise _unknown("collective", name, COLLECTIVES)


def sweep_sizes(smallest: int, largest: int, factor: int) -> list[int]:
    """`smallest`, then each size times `factor`, up to `largest`."""
    if smallest > largest:
        raise ValueError(f"-b {format_size(smallest)} is more than -e {format_size(largest)}")
    sizes = []
    while smallest <= largest:
        sizes.append(smallest)
        smallest = smallest * factor or 1
    return sizes


def plan_series(collective: str, ranks: int, dtype: str, op: str, sizes: list[int]) -> list[Series]:
    """The series for a type and an op, either of which may be 'all'.

    Sizes are rounded down to whole elements in each piece, and those too small for one are left
    out. A collective that only moves data ignores the op.
    """
    traits = COLLECTIVES[collective]
    pieces = ranks if traits.in_pieces else 1
    dtype = _NCCL_TYPE_NAMES.get(dtype, dtype)
    if dtype not in (*_TYPES, "all"):
        raise _unknown("type", dtype, [*_TYPES, "all"])
    if op not in (*_OPS, "all"):
        raise _unknown("op", op, [*_OPS, "all"])
    if traits.reduces and "all" not in (dtype, op) and op not in _TYPES[dtype][1]:
        raise ValueError(f"{dtype} has no op {op!r}; choose from {', '.join(_TYPES[dtype][1])}")
    series = []
    for name, (width, ops) in _TYPES.items():
        unit = width * pieces
        counts = sorted({size // unit * pieces for size in sizes if size == 0 or size >= unit})
        chosen = [each for each in ops if op in (each, "all")] if traits.reduces else [NO_OP]
        if counts and dtype in (name, "all"):
            series += [Series(name, each, counts) for each in chosen]
    if not series:
        least = "one element" if pieces == 1 else f"one element for each of {pieces} ranks"
        raise ValueError(f"no size up to {format_size(sizes[-1])} holds {least}; raise -e")
    return series


def _unknown(what: str, name: str, choices: Iterable[str]) -> ValueError:
    return ValueError(f"unknown {what} {name!r}; choose from {', '.join(choices)}")

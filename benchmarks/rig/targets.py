"""What Clique aims at, in each place, for each call and size."""

import dataclasses
from collections.abc import Callable

from rig.collectives import ALL_REDUCES

KIB, MIB = 1 << 10, 1 << 20


@dataclasses.dataclass(frozen=True)
class Target:
    ratio: float = 1.0  # the least that the best peer's time over Clique's may be
    floor: float | None = None  # the most that Clique's time over the floor's may be
    host_us: float | None = None  # the most host time that a call may take
    mean: float | None = None  # the least geometric mean of the ratios over all sizes


Targets = Callable[[str, int, int], Target]
"""By collective, bytes and ranks."""


def ahead(collective: str, size: int, ranks: int) -> Target:
    return Target()


def host(collective: str, size: int, ranks: int, *, cores: int) -> Target:
    if collective not in ALL_REDUCES:
        return Target(mean=1.5)
    if ranks > cores:
        return Target(1.6)
    return Target(2.0) if ranks > 2 else Target(3.0 if size <= 16 * KIB else 1.6)


def backend(collective: str, size: int, ranks: int) -> Target:
    return Target(4.0 if collective in ALL_REDUCES else 1.0)


def time_sliced(collective: str, size: int, ranks: int) -> Target:
    if collective not in ALL_REDUCES:
        return Target()
    return Target(20.0 if size >= 16 * MIB else 3.3 if size >= MIB else 2.2)


def mps_graph(collective: str, size: int, ranks: int) -> Target:
    if collective not in ALL_REDUCES:
        return Target(floor=1.25 if size >= 64 * MIB else None)
    ratio = 1.25 if size >= 16 * MIB else 1.5 if size == 4 * KIB else 1.0
    return Target(ratio, 1.15 if size >= 64 * MIB else None)


def mps_eager(collective: str, size: int, ranks: int) -> Target:
    return Target(host_us=10.0 if collective in ALL_REDUCES else None)

"""What the daemon tells its log, its feed and its metrics."""

import enum
import logging
from collections.abc import Callable
from dataclasses import dataclass

log = logging.getLogger(__name__)


class Kind(enum.StrEnum):
    FORMED = "formed"
    NOT_FORMED = "not_formed"
    RESUMED = "resumed"
    CLOSED = "closed"
    STALLED = "stalled"
    MOVING = "moving"
    RANK_LOST = "rank_lost"
    TIMEOUT = "timeout"
    MISMATCH = "mismatch"
    ABORTED = "aborted"
    VACANT = "vacant"
    REJOINING = "rejoining"
    REJOINED = "rejoined"
    NOT_REJOINED = "not_rejoined"


@dataclass(frozen=True)
class Event:
    """`name` and `message` are printable: what users wrote in them is escaped."""

    kind: Kind
    uid: int
    clique: int  # 0 if it never formed
    name: str
    ranks: tuple[int, ...]  # the culprits, or the places concerned
    message: str


Listener = Callable[[Event], object]


def log_event(event: Event) -> None:
    """A sound job leaves no line: a node may run thousands of them a day."""
    if event.kind not in (Kind.FORMED, Kind.CLOSED, Kind.RESUMED):
        recovering = event.kind in (Kind.MOVING, Kind.VACANT, Kind.REJOINING, Kind.REJOINED)
        level = logging.INFO if recovering else logging.WARNING
        log.log(
            level, "%s: clique '%s' of uid %d: %s", event.kind, event.name, event.uid, event.message
        )

"""After a failure across nodes, finds the ranks that go on."""

from collections.abc import Callable
from typing import TypeVar

from clique_client._bootstrap.lease import Check
from clique_client._calls.failure_report import name_ranks
from clique_client._core.errors import CliqueError, CollectiveTimeoutError
from clique_client._multinode.backoff import backoff
from clique_client._multinode.failure_detector import CAUSE_DELAY, FailureDetector

T = TypeVar("T")


class _OutdatedError(CliqueError):
    """Another rank has gone meanwhile."""


def regroup_survivors(
    detector: FailureDetector, regroup: Callable[[list[int], Check], T], check_open: Check
) -> T:
    """No rank decides. Each forms a clique that is named for those it believes to be left, and
    starts again when it hears of one more loss. So all end up in the same."""
    heartbeat = detector.heartbeat
    rank, everyone = heartbeat.link.rank, range(heartbeat.link.size)
    heartbeat.write(everyone, f"shrink/{rank}", b"")

    def remaining() -> list[int]:
        detector.ping_all()
        unreachable = heartbeat.unreachable.copy()
        heartbeat.poll()
        failures, departures = heartbeat.failures.copy(), heartbeat.departures.copy()
        check_open()  # last, because a rank that has closed can reach nobody
        named = {culprit for *_, culprits in failures.values() for culprit in culprits}
        if rank in named:
            text = f"cannot shrink: rank {rank} has been left out, because it came too late"
            raise CollectiveTimeoutError(text, [rank])
        ahead = {peer for peer, (_, shrunk) in departures.items() if shrunk}
        gone = (named | unreachable | departures.keys()) - ahead
        return [peer for peer in everyone if peer not in gone]

    def check() -> None:
        if remaining() != members:
            raise _OutdatedError

    while True:
        for _ in backoff(detector.timeout):
            members = remaining()
            if not (late := [peer for peer in members if f"shrink/{peer}" not in heartbeat.store]):
                break
        else:
            raise CollectiveTimeoutError(f"cannot shrink: {name_ranks(late)} did not call it", late)
        try:
            return regroup(members, check)
        except CliqueError:
            if all(remaining() == members for _ in backoff(CAUSE_DELAY)):
                raise

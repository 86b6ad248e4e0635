"""After a failure across nodes, finds the ranks that go on."""

from collections.abc import Callable
from typing import TypeVar

from clique_client._bootstrap.lease import Check
from clique_client._calls.failure_report import name_ranks
from clique_client._core.errors import CliqueError, CollectiveTimeoutError
from clique_client._multinode.patience import tries
from clique_client._multinode.watch import NEWS, Watch

T = TypeVar("T")


class _OutdatedError(CliqueError):
    """Another rank has gone meanwhile."""


def gather(watch: Watch, regroup: Callable[[list[int], Check], T], check_open: Check) -> T:
    """No rank decides. Each forms a clique that is named for those it believes to be left, and
    starts again when it hears of one more loss. So all end up in the same."""
    notices = watch.notices
    rank, everyone = notices.link.rank, range(notices.link.size)
    notices.write(everyone, f"shrink/{rank}", b"")

    def remaining() -> list[int]:
        check_open()
        watch.keep_in_touch()
        unreachable = notices.unreachable.copy()
        notices.poll()
        verdicts, farewells = notices.verdicts.copy(), notices.farewells.copy()
        named = {culprit for *_, culprits in verdicts.values() for culprit in culprits}
        if rank in named:
            text = f"cannot shrink: rank {rank} has been left out, because it came too late"
            raise CollectiveTimeoutError(text, [rank])
        ahead = {peer for peer, (_, shrunk) in farewells.items() if shrunk}
        gone = (named | unreachable | farewells.keys()) - ahead
        return [peer for peer in everyone if peer not in gone]

    def check() -> None:
        if remaining() != members:
            raise _OutdatedError

    while True:
        for _ in tries(watch.timeout):
            members = remaining()
            if not (late := [peer for peer in members if f"shrink/{peer}" not in notices.board]):
                break
        else:
            raise CollectiveTimeoutError(f"cannot shrink: {name_ranks(late)} did not call it", late)
        try:
            return regroup(members, check)
        except CliqueError:
            if all(remaining() == members for _ in tries(NEWS)):
                raise

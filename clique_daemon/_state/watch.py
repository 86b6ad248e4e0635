"""Looks into running cliques: for `clique status`, and for stalls and failures nobody reports."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator

from clique_daemon._state import across_nodes, reading
from clique_daemon._state.events import Kind
from clique_daemon._state.model import Clique, Joiner, User
from clique_daemon._state.registry import Registry
from clique_proto.layout import RankBlock, State, block_bytes
from clique_proto.lease import printable
from clique_proto.v1.status_pb2 import CliqueStatus, RankStatus, Vacancy

# What one round may cost, in reads of a block. It keeps an idle daemon under 1% of a core however
# many cliques there are; beyond it they take turns.
_READS_A_ROUND = 600
_READS_A_FULL_LOOK = 10  # for each rank, in time rather than in calls
_SPIN_PAUSE_NS = 500_000_000  # a kernel that spins may be off the GPU for a while


class Watch:
    def __init__(
        self, registry: Registry, stall_seconds: float, clock: Callable[[], int] = time.monotonic_ns
    ) -> None:
        self._registry = registry
        self._stall_seconds = stall_seconds
        self._clock = clock
        self._queue: deque[Clique] = deque()

    def make_round(self) -> None:
        if not self._queue:
            self._queue.extend(self._registry.cliques())
        budget = _READS_A_ROUND
        while self._queue and budget > 0:
            clique = self._queue.popleft()
            if not clique.members or clique.failure_told:
                continue
            budget -= 1 + clique.control.size
            complete = len(clique.members) == clique.control.size
            if complete and not clique.stalled and clique.control.is_quiet():
                clique.gpu_waits.clear()
            else:
                budget -= _READS_A_FULL_LOOK * clique.control.size
                self._look(clique)

    def statuses(self, uid: int) -> Iterator[CliqueStatus]:
        """What this user may see. The registry may change between items."""
        for user in list(self._registry.users.values()):
            if uid not in (0, user.uid):
                continue
            for name in list(user.forming):
                if waiting := user.forming.get(name):
                    yield _forming(user, name, waiting)
            for clique in list(user.cliques.values()):
                if clique.members:
                    yield self._look(clique)

    def _look(self, clique: Clique) -> CliqueStatus:
        """Also tells the listeners of what has changed since the last look."""
        control = clique.control
        for rank in range(control.size):
            if rank not in clique.members and control.state(rank) == State.DEAD:
                clique.mark_dead(rank)  # it died while no daemon was there
        failure_report = clique.tell_failure()
        ranks = self._read_ranks(clique)
        status = CliqueStatus(
            id=f"{clique.id:016x}",
            name=printable(clique.name),
            uid=clique.user.uid,
            state=CliqueStatus.RUNNING,
            age_seconds=time.monotonic() - clique.since,
            control_bytes=block_bytes(control.size),
            ranks=ranks,
            vacancies=_vacancies(clique),
        )
        if failure_report is not None:
            status.state = CliqueStatus.FAILED
            status.summary = reading.describe_failure(failure_report, control.size)
            status.culprits.extend(reading.culprits(failure_report, control.size))
            return status
        longest = max((rank.waiting_seconds for rank in ranks if rank.waiting_for), default=0)
        if culprits := reading.holding_up(ranks):
            status.culprits.extend(culprits)
            status.summary = f"waiting {longest:.1f} s for {reading.name_ranks(culprits)}"
        stalled = bool(culprits) and longest >= self._stall_seconds
        if stalled:
            status.state = CliqueStatus.STALLED
        if stalled != clique.stalled:
            clique.stalled = stalled
            if stalled:
                clique.tell(Kind.STALLED, status.summary, culprits)
            else:
                clique.tell(Kind.MOVING, "the stall is over")
        return status

    def _read_ranks(self, clique: Clique) -> list[RankStatus]:
        now = self._clock()
        blocks, rounds = clique.control.ranks(), clique.control.rounds()
        ranks = reading.read_ranks(blocks, _spinning(clique, blocks, now), now)
        earlier, clique.gpu_waits = clique.gpu_waits, {}
        places = clique.across.held if clique.across else clique.places
        for status, block, place in zip(ranks, blocks, places, strict=True):
            status.place = place
            if lease := clique.members.get(status.rank):
                status.attached, status.pid = True, lease.pid
            if status.wait in (RankStatus.GPU, RankStatus.GPU_TRANSFER):
                # A replayed graph repeats its tags, but not `rounds`, and wipes a message's mark.
                key = (status.rank, rounds, block.arrive.passed, block.p2p_wait)
                clique.gpu_waits[key] = earlier.get(key, now)
                status.waiting_seconds = (now - clique.gpu_waits[key]) / 1e9
        return ranks


def _vacancies(clique: Clique) -> Iterator[Vacancy]:
    if clique.across:
        yield from across_nodes.vacancies(clique, clique.across)
        return
    newcomers = clique.user.newcomers_of(clique)
    for place in clique.vacancies():
        if joiner := newcomers.get(place):
            seconds = time.monotonic() - joiner.since
            yield Vacancy(place=place, wanted=True, pid=joiner.lease.pid, waiting_seconds=seconds)
        else:
            yield Vacancy(place=place)


def _spinning(clique: Clique, blocks: list[RankBlock], now_ns: int) -> set[int]:
    """A kernel leaves its words as they are when a spin ends, so only a count that moves is one."""
    for rank, block in enumerate(blocks):
        stuck, spun_ms, moved = clique.spins.get(rank, (None, 0, -math.inf))
        if stuck != block.stuck:
            moved = -math.inf
        elif spun_ms != block.spun_ms:
            moved = now_ns
        clique.spins[rank] = (block.stuck, block.spun_ms, moved)
    return {rank for rank, (*_, moved) in clique.spins.items() if now_ns - moved < _SPIN_PAUSE_NS}


def _forming(user: User, name: bytes, waiting: dict[int, Joiner]) -> CliqueStatus:
    now, first = time.monotonic(), next(iter(waiting.values()))
    absent = [rank for rank in range(first.request.size) if rank not in waiting]
    ranks = [
        RankStatus(rank=r, place=r, state=RankStatus.ABSENT) for r in range(first.request.size)
    ]
    for rank, joiner in waiting.items():
        ranks[rank] = RankStatus(
            rank=rank,
            place=rank,
            state=RankStatus.JOINING,
            attached=True,
            pid=joiner.lease.pid,
            wait=RankStatus.HOST,
            waiting_for=absent,
            waiting_seconds=now - joiner.since,
        )
    return CliqueStatus(
        name=printable(name),
        uid=user.uid,
        state=CliqueStatus.FORMING,
        age_seconds=now - first.since,
        summary=f"waiting {now - first.since:.1f} s for {reading.name_ranks(absent)} to join",
        culprits=absent,
        ranks=ranks,
    )

"""One rank of a soak's job: it works, suffers its faults, and shrinks and goes on after others'."""

import ctypes
import mmap
import os
import random
import signal
import threading
import time
from dataclasses import dataclass

import numpy as np

import clique_client as clique
from rig.soak_steps import IN_PLACE_COUNT, Step, require

PATIENCE = 60  # seconds; whatever takes longer is a hang
# Of a job in which somebody must be timed out, or must not be: on one node, and on several.
SHORT_TIMEOUTS = 1.0, 3.0
LEAST_STEPS = 12
_FAILURES = (clique.PeerLostError, clique.CollectiveTimeoutError, clique.AbortedError)
_SENTINEL = -7


@dataclass(frozen=True)
class Fault:
    rank: int
    kind: str  # kill, stop or interrupt
    during: str  # init, work, split, shrink, grow or rejoin
    delay: float  # from the start of that


@dataclass(frozen=True)
class Job:
    seed: int
    size: int
    layout: tuple[int, ...]  # each rank's daemon
    returning: frozenset[int]  # ranks that are killed, and then started again
    second_deaths: tuple[Fault, ...]  # of their first replacements, which are replaced in turn
    faults: tuple[Fault, ...]
    suspended: bool  # as a whole, for longer than its timeout
    leaves_a_recv: bool
    daemon_signal: signal.Signals | None
    delay: float  # of the suspension or the daemon's signal

    @classmethod
    def draw(cls, seed: int, daemon_kills: float, nodes: int) -> "Job":
        chance = random.Random(seed)
        size, faults = chance.randint(2, 4), []
        slowness = 1 if nodes == 1 else 5
        count = chance.choices([0, 1, 2], [1, 2, 2])[0]
        for rank in chance.sample(range(size), count):
            kind = chance.choices(["kill", "interrupt", "stop"], [4, 5, 1])[0]
            if kind != "interrupt" and sum(f.kind != "interrupt" for f in faults) == size - 1:
                kind = "interrupt"  # somebody must be left
            during = chance.choice(
                ["shrink", "shrink", "work", "grow"] if faults else ["work", "work", "split"]
            )
            if kind == "kill" and count == 1 and chance.random() < 0.15:
                during = "init"
            longest = 0.008 if during in ("split", "shrink", "grow") else 0.03
            faults.append(Fault(rank, kind, during, chance.uniform(1e-5, longest) * slowness))
        suspended = chance.random() < 0.03 and all(f.kind == "interrupt" for f in faults)
        hurried = suspended or any(f.kind == "stop" for f in faults)
        how = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        lost_daemon = how if chance.random() < daemon_kills and not hurried else None
        leaves = chance.random() < 0.03
        layout = list(range(min(chance.randint(min(nodes, 2), nodes), size)))
        layout += chance.choices(layout, k=size - len(layout))
        chance.shuffle(layout)
        killed = (f.rank for f in faults if f.kind == "kill" and f.during != "init")
        returning = [rank for rank in killed if chance.random() < 0.7]
        second_deaths = [
            Fault(rank, "kill", "rejoin", chance.uniform(1e-5, 0.06) * slowness)
            for rank in returning
            if chance.random() < 0.3
        ]
        lives = (frozenset(returning), tuple(second_deaths), tuple(faults))
        delay = chance.uniform(0, 0.1) * slowness
        return cls(seed, size, tuple(layout), *lives, suspended, leaves, lost_daemon, delay)

    def lives(self, rank: int) -> list[Fault | None]:
        """The fault of each process that is this rank in turn."""
        faults = [fault for fault in self.faults + self.second_deaths if fault.rank == rank]
        return faults + [None] * (rank in self.returning or not faults)

    def victims(self, *kinds: str) -> set[int]:
        return {fault.rank for fault in self.faults if fault.kind in kinds}

    @property
    def timeout(self) -> float:
        short = SHORT_TIMEOUTS[any(self.layout)]
        return short if self.suspended or self.victims("stop") else PATIENCE


class Board(ctypes.Structure):
    """What the ranks and their driver tell each other."""

    _fields_ = (
        ("hold", ctypes.c_bool),  # the ranks must work on
        ("struck", ctypes.c_bool * 4),  # a rank's fault has come
        ("left_out", ctypes.c_bool * 4),  # the others have regrouped without it
    )

    @classmethod
    def shared(cls) -> "Board":
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))


class Rank:
    def __init__(self, job: Job, name: int, life: int, clique_name: str, board: Board) -> None:
        self.job, self.name, self.board = job, name, board
        self.fault, self.is_newcomer, self.clique_name = (
            job.lives(name)[life],
            life > 0,
            clique_name,
        )
        self.is_doomed = bool(self.fault and self.fault.kind != "interrupt")
        self.names = list(range(job.size))  # each rank's first number, if that is known
        self.number = 0
        self.armed = self.must_shrink = False
        self.symmetric: np.ndarray | None = None
        self.abandoned: list[np.ndarray] = []  # symmetric arrays of failed cliques
        self.torn: np.ndarray | None = None

    def live(self) -> None:
        if not self._join():
            return
        try:
            self._survive()
        except KeyboardInterrupt:  # it has landed in the handling of a failure
            self.must_shrink = True
            self._survive()
        for x in self.abandoned:
            require(
                (x == _SENTINEL).all(), "a rank that was left behind has written a survivor's array"
            )
        if self.job.leaves_a_recv and not self.must_shrink:
            self.comm.recv(np.ones(1), self.comm.rank, 99, async_op=True)

    def _join(self) -> bool:
        job = self.job
        doomed = any(fault.during == "init" for fault in job.faults)
        self._arm("rejoin" if self.is_newcomer else "init")
        while True:
            try:
                timeout = 1 if doomed else PATIENCE
                self.comm = clique.init(
                    self.clique_name,
                    rank=self.name,
                    size=job.size,
                    timeout=timeout,
                    rejoin=self.is_newcomer,
                )
            except clique.CliqueError as error:
                # With CLIQUE_DIR set, a rank that has not met a daemon yet waits only 2 s for one.
                if job.daemon_signal and "no daemon answers" in str(error):
                    continue
                if doomed and isinstance(
                    error, clique.PeerLostError | clique.CollectiveTimeoutError
                ):
                    return False
                raise
            else:
                require(
                    (self.comm.rank in self.comm.joined) == self.is_newcomer, "a wrong comm.joined"
                )
                self.comm.timeout = job.timeout
                return not doomed

    def _survive(self) -> None:
        while True:
            try:
                if self.must_shrink and not self._shrink():
                    return
                if self._work():
                    return
            except KeyboardInterrupt:
                self.must_shrink = True
            except _FAILURES as error:
                self.must_shrink = True
                if self.names:
                    blamed = {self.names[rank] for rank in getattr(error, "ranks", ())}
                    require(
                        blamed <= self.job.victims("kill", "stop"),
                        f"a healthy rank is blamed: {error}",
                    )

    def _shrink(self) -> bool:
        """False if this rank has been left out."""
        self.names = []
        self._arm("shrink")
        try:
            self.comm = self.comm.shrink()
        except clique.CollectiveTimeoutError:
            if self.name not in self.job.victims("stop"):
                raise
            return False
        self.must_shrink = False
        x, self.symmetric, torn, self.torn = self.symmetric, None, self.torn, None
        if torn is not None:
            try:
                self.comm.send(torn, self.comm.rank, 98, async_op=True)
                require(False, "a torn input was taken")
            except ValueError:
                pass
        if x is not None:
            x[:] = _SENTINEL
            self.abandoned.append(x)
        return True

    def _work(self) -> bool:
        """False if the clique has grown, and there is more to do."""
        comm, board, job = self.comm, self.board, self.job
        self.names, doomed = comm.all_gather(np.array([[self.name, self.is_doomed]])).T.tolist()
        require({self.names[r] for r in comm.joined} <= job.returning, f"{comm.joined} joined")
        healthy = set(range(job.size)) - job.victims("kill", "stop")
        require(
            self.names == sorted(self.names) and healthy <= set(self.names),
            f"regrouped as {self.names}",
        )
        for name in set(range(job.size)) - set(self.names):
            board.left_out[name] = True
        self.number = int(comm.all_reduce(np.array([self.number]), "max")[0])
        self.symmetric = comm.empty(IN_PLACE_COUNT, "int64")
        self._arm("work")
        while True:
            self.number += 1
            self._step(Step(comm, job.seed, self.number))
            # A stopped rank's fault is not over until it has woken, and ended.
            waiting = board.hold or not all(board.struck[fault.rank] for fault in job.faults)
            waiting = waiting or any(doomed) or not job.returning <= set(self.names)
            if not comm.all_reduce(np.array([waiting or self.number < LEAST_STEPS]), "max")[0]:
                return True
            if self.number > LEAST_STEPS or comm.size < job.size:
                self._arm("grow")
            self.comm = comm.grow()
            if self.comm is not comm:
                self.names, self.symmetric = [], None
                return False
            if self.number > 100:
                time.sleep(0.005)  # leaves the cores to a daemon that is starting

    def _step(self, step: Step) -> None:
        kind = step.shared.choices(
            ["collective", "messages", "in place", "refusals", "team"], [8, 3, 3, 1, 1]
        )[0]
        if kind == "in place":
            self._in_place(
                self.symmetric if step.shared.random() < 0.5 else np.empty(IN_PLACE_COUNT, "int64")
            )
        elif kind == "team":
            self._arm("split")
            # The parent would time out on ranks that wait for the culprit in a team.
            step.team(1 if self.job.victims("stop") else 2)
        else:
            getattr(step, kind)()

    def _in_place(self, x: np.ndarray) -> None:
        x[:] = self.number + self.comm.rank
        try:
            self.comm.all_reduce(x)
        except _FAILURES as error:
            if "begun to overwrite" in str(error):
                self.torn = x
            else:
                require((x == self.number + self.comm.rank).all(), "an input was torn in silence")
            raise
        size = self.comm.size
        require((x == size * self.number + size * (size - 1) // 2).all(), "a wrong sum in place")

    def _arm(self, during: str) -> None:
        fault = self.fault
        if self.armed or not fault:
            return
        # A first fault may strike where no shrink follows, or keep every team from forming.
        if fault.during != during and not (during == "split" and self.number > 100):
            return
        self.armed = True
        if fault.kind == "interrupt":
            signal.signal(signal.SIGALRM, self._interrupt)
            signal.setitimer(signal.ITIMER_REAL, fault.delay)
        else:
            threading.Timer(fault.delay, self._strike).start()

    def _interrupt(self, *_: object) -> None:
        self.board.struck[self.name] = True
        raise KeyboardInterrupt

    def _strike(self) -> None:
        self.board.struck[self.name] = True
        os.kill(
            os.getpid(), signal.SIGKILL if self.name in self.job.victims("kill") else signal.SIGSTOP
        )

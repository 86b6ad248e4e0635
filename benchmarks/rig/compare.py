"""Run contenders in turns, so that drift in the machine's speed falls on all of them alike."""

import contextlib
import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import clique_client as clique
from rig import report
from rig.collectives import lengths
from rig.contenders import CONTENDERS, Case, Setting, Way
from rig.targets import Targets
from rig.timing import Method, Sampler, Samples

_T = TypeVar("_T")

_FEWEST_TURNS = 3
_MOST_TURNS = 9
_MOST_SAMPLES_A_TURN = 2000
_TRIAL_COUNT = 1024


@dataclasses.dataclass
class _Entry:
    """One way of one contender, at one size."""

    contender: str
    way: str
    case: Case
    sampler: Sampler
    turns: int = 0
    samples_a_turn: int = 0
    times: list[float] = dataclasses.field(default_factory=list)
    host_times: list[float] = dataclasses.field(default_factory=list)
    wrong: int = 0

    def take(self, samples: int) -> Samples:
        taken = self.sampler(samples)
        self.wrong += taken.wrong
        return taken


class Comparison:
    """Clique and some peers, set up on every rank. All ranks make the same calls on it."""

    def __init__(
        self,
        setting: Setting,
        peers: Sequence[str],
        collectives: Sequence[str],
        json_file: Path | None,
    ) -> None:
        self._collectives = collectives
        self._setting = setting
        self._comm = setting.comm
        self._json_file = json_file
        self._ways: dict[tuple[str, str, str], Way] = {}  # by contender, collective and name
        self._not_run: dict[str, str] = {}
        self._tables: list[dict[str, Any]] = []
        self.wrong = 0
        self._set_up("clique", "backend" if setting.through_torch else "clique")
        for peer in peers:
            self._set_up(peer, peer)

    def table(
        self,
        title: str,
        method: Method,
        sizes: Sequence[int],
        seconds: float,
        targets: Targets,
    ) -> None:
        """Measure and print."""
        columns = list(dict.fromkeys(contender for contender, _, _ in self._ways))
        self._print(report.comparison_head(f"{title}; {self._comm.size} ranks", columns))
        rows: list[dict[str, Any]] = []
        self._tables.append({"title": title, "ranks": self._comm.size, "rows": rows})
        for collective in self._collectives:
            ratios = []
            for size in sizes:
                if not all(lengths(collective, size // 4, self._comm.size)):
                    continue  # too short to give each rank a piece
                figures = self._measure(method, collective, size, seconds, cold=not rows)
                aim = targets(collective, size, self._comm.size)
                row = report.Row(collective, size, figures, aim.ratio, aim.floor, aim.host_us)
                self._print(report.comparison_row(row, columns))
                rows.append(row.record())
                ratios += [row.ratio] if row.ratio else []
                # After every row, so that a run cut short keeps what it had.
                if self._comm.rank == 0:
                    document = {"tables": self._tables, "not_run": self._not_run}
                    report.write_json(self._json_file, document)
            if ratios and aim.mean:
                self._print(report.mean_line(collective, ratios, aim.mean))

    def _set_up(self, contender: str, kind: str) -> None:
        ways = self._attempt(contender, functools.partial(CONTENDERS[kind], self._setting))
        for (collective, name), way in (ways or {}).items():
            who, try_out = f"{contender} {name} {collective}", functools.partial(self._try_out, way)
            if collective in self._collectives and self._attempt(who, try_out):
                self._ways[contender, collective, name] = way

    def _try_out(self, way: Way) -> bool:
        """Libraries connect and load kernels at their first call, so that is part of set-up."""
        self._call_once(way(min(_TRIAL_COUNT, self._setting.longest)))
        return True

    def _call_once(self, case: Case) -> None:
        case.call()
        if self._setting.device == "cuda":
            sys.modules["torch"].cuda.current_stream().synchronize()

    def _attempt(self, who: str, step: Callable[[], _T]) -> _T | None:
        """The step's result, or `None` on every rank if a peer's step fails on any."""
        result, reason = None, None
        try:
            result = step()
        except Exception as error:
            if who.startswith("clique"):
                raise
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
        if self._largest(reason is not None)[0]:
            self._not_run[who] = reason or "it failed on another rank"
            self._print(f"not run: {who}: {self._not_run[who]}")
            return None
        return result

    def _measure(
        self, method: Method, collective: str, size: int, seconds: float, *, cold: bool
    ) -> list[report.Figure]:
        entries = []
        for (contender, its_collective, name), way in self._ways.items():
            if its_collective != collective:
                continue
            case = way(size // 4)
            who = f"{contender} {name} {collective} at {size} B"
            if sampler := self._attempt(who, functools.partial(self._warm_up, method, case)):
                entries.append(_Entry(contender, name, case, sampler))
        for entry in entries:
            if cold:
                entry.take(1)  # Loads the method's own kernels, which would eat the budget.
            self._budget(entry, seconds)
        for turn in range(_MOST_TURNS):
            first = turn % len(entries)
            for entry in entries[first:] + entries[:first]:
                # An entry with few turns has them spread over the whole measurement.
                if turn * entry.turns % _MOST_TURNS < entry.turns:
                    self._comm.barrier()
                    taken = entry.take(entry.samples_a_turn)
                    entry.times += taken.times
                    entry.host_times += taken.host_times
        return [self._figure(entry) for entry in entries]

    def _warm_up(self, method: Method, case: Case) -> Sampler | None:
        self._call_once(case)  # Eagerly first, so that a capture finds its memory mapped.
        return method(case)

    def _budget(self, entry: _Entry, seconds: float) -> None:
        """Fit the turns to the time, by untimed samples. All ranks reach the same numbers."""
        samples = 1
        while True:
            self._comm.barrier()
            start = time.perf_counter()
            entry.take(samples)
            (elapsed,) = self._largest(time.perf_counter() - start)
            if elapsed > seconds / 16 or samples >= _MOST_SAMPLES_A_TURN:
                break
            samples *= 4
        affordable = int(seconds / elapsed * samples)
        entry.turns = min(max(affordable, _FEWEST_TURNS), _MOST_TURNS)
        entry.samples_a_turn = min(max(affordable // entry.turns, 1), _MOST_SAMPLES_A_TURN)

    def _figure(self, entry: _Entry) -> report.Figure:
        own_median, own_p99 = np.percentile(entry.times, [50, 99])
        own_host = float(np.median(entry.host_times or [0]))
        median, p99, wrong, host = self._largest(own_median, own_p99, entry.wrong, own_host)
        self.wrong += entry.wrong
        details = (len(entry.times), int(wrong), entry.case.note, host or None)
        return report.Figure(entry.contender, entry.way, median, p99, *details)

    def _largest(self, *values: float) -> list[float]:
        largest: list[float] = self._comm.all_reduce(np.array(values, np.float64), "max").tolist()
        return largest

    def _print(self, text: str) -> None:
        if self._comm.rank == 0:
            print(text, flush=True)


@contextlib.contextmanager
def comparison(
    comm: clique.Communicator,
    device: str,
    sizes: Sequence[int],
    peers: Sequence[str],
    json_file: Path | None,
    collectives: Sequence[str] = ("all_reduce",),
    *,
    gpu_each: bool = False,
    through_torch: bool = False,
) -> Iterator[Comparison]:
    """Set the contenders up, and afterwards take torch's groups down."""
    # Held until the barrier: a peer's memory must outlive the other ranks' last use of it.
    setting = Setting(comm, device, max(sizes) // 4, gpu_each, through_torch)
    contest = Comparison(setting, peers, collectives, json_file)
    yield contest
    comm.barrier()
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_initialized():
        distributed.destroy_process_group()

"""Tables that put each figure beside its target, and the same as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clique_client._cli.sizes import format_size

_CELL = 28
# Columns that are not peers.
OURS = ("clique", "symmetric", "floor")


@dataclasses.dataclass(frozen=True)
class Figure:
    """One way of one contender at one size. Times and `wrong` are those of the worst rank."""

    contender: str
    way: str
    median_us: float
    p99_us: float
    samples: int
    wrong: int
    note: str
    host_us: float | None = None  # the median time to queue an eager GPU call


@dataclasses.dataclass(frozen=True)
class Row:
    """All contenders in one collective at one size."""

    collective: str
    size: int
    figures: list[Figure]
    target: float | None
    floor_limit: float | None = None
    host_limit: float | None = None

    def best(self, contender: str) -> Figure | None:
        """The contender's fastest way, if it ran."""
        own = [figure for figure in self.figures if figure.contender == contender]
        return min(own, key=lambda figure: figure.median_us, default=None)

    @property
    def ratio(self) -> float | None:
        """The best peer's time over Clique's: above 1, Clique is faster."""
        peers = [figure.median_us for figure in self.figures if figure.contender not in OURS]
        ours = self.best("clique")
        return min(peers) / ours.median_us if peers and ours else None

    @property
    def over_floor(self) -> float | None:
        ours, floor = self.best("clique"), self.best("floor")
        return ours.median_us / floor.median_us if ours and floor else None

    @property
    def host_us(self) -> float | None:
        ours = self.best("clique")
        return ours.host_us if ours else None

    @property
    def verdict(self) -> str:
        """Capitals mark a loss."""
        if wrong := [figure.contender for figure in self.figures if figure.wrong]:
            return f"WRONG: {', '.join(dict.fromkeys(wrong))}"
        ratio, over_floor, host_us = self.ratio, self.over_floor, self.host_us
        misses = {
            "SLOWER": ratio and ratio < 1,
            "MISSED ratio": ratio and self.target and 1 <= ratio < self.target,
            "MISSED floor": over_floor and self.floor_limit and over_floor > self.floor_limit,
            "MISSED host time": host_us and self.host_limit and host_us > self.host_limit,
        }
        missed = [text for text, holds in misses.items() if holds]
        return ", ".join(missed) or ("met" if ratio or self.floor_limit else "no peer")

    def record(self) -> dict[str, Any]:
        """The row for a JSON file, with every way of every contender."""
        return {
            "collective": self.collective,
            "bytes": self.size,
            "ratio": self.ratio,
            "target": self.target,
            "floor_limit": self.floor_limit,
            "host_limit": self.host_limit,
            "verdict": self.verdict,
            "figures": [dataclasses.asdict(figure) for figure in self.figures],
        }

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Row":
        figures = [Figure(**figure) for figure in record["figures"]]
        limits = (record[name] for name in ("target", "floor_limit", "host_limit"))
        return cls(record["collective"], record["bytes"], figures, *limits)


@dataclasses.dataclass(frozen=True)
class Reading:
    """A figure that has no peer, and the limit that it should stay within, if it has one."""

    name: str
    value: float
    unit: str
    limit: float | None
    detail: str = ""

    @property
    def verdict(self) -> str:
        """Capitals mark a miss."""
        if self.limit is None:
            return ""
        return "met" if self.value <= self.limit else "MISSED"


def comparison_head(title: str, columns: Sequence[str]) -> str:
    """The lines above the rows of a comparison."""
    names = "".join(f"{name:>{_CELL}}" for name in columns)
    return (
        f"\n{title}\n"
        "microseconds a call on the slowest rank, median (p99); ratio = best peer / clique\n"
        f"{'':15}{'size':>8}{names}{'ratio':>8}{'target':>8}"
    )


def comparison_row(row: Row, columns: Sequence[str]) -> str:
    """One line of a comparison. It names a contender's fastest way, and any staged one."""
    cells = []
    for contender in columns:
        figure = row.best(contender)
        if figure is None:
            cells.append("-")
            continue
        several = sum(other.contender == contender for other in row.figures) > 1
        times = f"{number(figure.median_us)} ({number(figure.p99_us)})"
        cells.append(f"{figure.way}: {times}" if several or figure.way == "staged" else times)
    ratio, target = ("-" if value is None else f"{value:.2f}" for value in (row.ratio, row.target))
    line = "".join(f" {cell:>{_CELL - 1}}" for cell in cells)
    label = f"{row.collective:15}{format_size(row.size):>8}"
    host = f"  (host {number(row.host_us)})" if row.host_us else ""
    return f"{label}{line}{ratio:>8}{target:>8}  {row.verdict}{host}"


def mean_line(collective: str, ratios: Sequence[float], target: float) -> str:
    mean = statistics.geometric_mean(ratios)
    verdict = "met" if mean >= target else "MISSED"
    return f"{collective:15}geometric mean of the ratios {mean:.2f}, target {target:.2f}  {verdict}"


def show_readings(title: str, readings: Sequence[Reading], json_file: Path | None) -> None:
    """Print the readings, and write them to the file if there is one."""
    width = max(len(reading.name) for reading in readings)
    print(f"\n{title}\n{'':{width}} {'measured':>12} {'target':>9}")
    for each in readings:
        value = f"{number(each.value)} {each.unit}"
        limit = "-" if each.limit is None else f"{each.limit:g} {each.unit}"
        print(f"{each.name:{width}} {value:>12} {limit:>9}  {each.verdict:6}  {each.detail}")
    records = [dataclasses.asdict(each) | {"verdict": each.verdict} for each in readings]
    write_json(json_file, {"title": title, "readings": records})


def write_json(path: Path | None, document: dict[str, Any]) -> None:
    """Write the document, if a file was asked for."""
    if path is not None:
        path.write_text(json.dumps(document, indent=2) + "\n")


def number(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"

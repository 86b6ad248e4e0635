"""Many jobs' results as one Markdown page and one plot."""

import itertools
import math
from pathlib import Path
from typing import Any

from clique_client._cli.sizes import format_size
from rig.report import OURS, Row, number

_LINES = {
    "clique": ("Clique", "tab:red", "-"),
    "symmetric": ("Clique, symmetric memory", "tab:red", "--"),
    "symm": ("torch symmetric memory", "tab:blue", "-"),
    "nccl": ("NCCL", "tab:green", "-"),
    "mpi": ("MPI", "tab:purple", "-"),
    "gloo": ("Gloo", "tab:orange", "-"),
    "floor": ("copy floor", "gray", ":"),
}
_PLOT_COLUMNS = 3


def markdown(results: dict[str, Any]) -> str:
    lines = [
        "# Results",
        "",
        "Microseconds a call on the slowest rank: median (p99). The ratio is the best peer's time "
        "over Clique's.",
    ]
    for table in results["tables"]:
        rows = [Row.from_record(record) for record in table["rows"]]
        columns = [name for name in _LINES if any(row.best(name) for row in rows)]
        head = [
            "call",
            "size",
            *(_LINES[name][0] for name in columns),
            "ratio",
            "target",
            "verdict",
        ]
        lines += ["", f"## {_title(table)}", "", _line(head), _line(["---"] * len(head))]
        lines += [_line(_cells(row, columns)) for row in rows]
    notes = [f"- {who}: {why}" for who, why in results["not_run"].items()]
    notes += [f"- {failure}" for failure in results["failed"]]
    return "\n".join([*lines, *(["", "## Not run", "", *notes] if notes else [])]) + "\n"


def plot(results: dict[str, Any], path: Path) -> None:
    """float32 all-reduce, in a panel for each table that has a peer."""
    from matplotlib.figure import Figure

    panels = []
    for table in results["tables"]:
        rows = [Row.from_record(row) for row in table["rows"] if row["collective"] == "all_reduce"]
        panels.append((_title(table), rows))
    beside_peers = [panel for panel in panels if any(row.ratio for row in panel[1])]
    panels = beside_peers or panels
    columns = min(len(panels), _PLOT_COLUMNS)
    height = math.ceil(len(panels) / columns)
    figure = Figure((4.4 * max(columns, 2), 2.8 * height + 0.8), layout="constrained")
    legend = {}
    for index, (title, rows) in enumerate(panels):
        axes = figure.add_subplot(height, columns, index + 1)
        for name, (label, color, style) in _LINES.items():
            points = [(row.size, best.median_us) for row in rows if (best := row.best(name))]
            if points:
                width = 2.0 if name in OURS[:2] else 1.2
                sizes, times = zip(*points, strict=True)
                (legend[label],) = axes.loglog(sizes, times, style, color=color, linewidth=width)
        ticks = [row.size for row in rows][::-1][:: -(-len(rows) // 5) or 1]
        axes.set_xticks(ticks, [format_size(size) for size in ticks], fontsize=8)
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.set_title(title, fontsize=9)
    figure.supylabel("median µs for a float32 all-reduce (lower is better)", fontsize=10)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)


def _title(table: dict[str, Any]) -> str:
    return f"{table['title']}; {table['ranks']} ranks"


def _cells(row: Row, columns: list[str]) -> list[str]:
    figures = map(row.best, columns)
    times = [f"{number(f.median_us)} ({number(f.p99_us)})" if f else "" for f in figures]
    ratios = [f"{value:.2f}" if row.ratio and value else "" for value in (row.ratio, row.target)]
    host = f"; host time {number(row.host_us)}" if row.host_us else ""
    return [row.collective, format_size(row.size), *times, *ratios, row.verdict + host]


def _line(cells: list[str]) -> str:
    return " | ".join(itertools.chain([""], cells, [""])).strip()

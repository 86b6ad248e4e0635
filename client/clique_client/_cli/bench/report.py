"""A sweep's rows, as the table of nccl-tests or as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence

NO_ROOT = -1


@dataclasses.dataclass(frozen=True)
class Timing:
    """The slowest rank's time, and the wrong elements of all ranks."""

    time_us: float
    algbw_gbs: float
    busbw_gbs: float
    wrong: int


@dataclasses.dataclass(frozen=True)
class Row:
    """One size of one type and op."""

    bytes: int
    count: int
    type: str
    op: str
    root: int
    path: str
    out_of_place: Timing
    in_place: Timing

    @property
    def wrong(self) -> int:
        """Wrong elements in either placement."""
        return self.out_of_place.wrong + self.in_place.wrong


def table_head(title: str) -> str:
    """The lines above the rows. All but rows start with '#', as scripts for nccl-tests expect."""
    names = f"{'time':>10} {'algbw':>7} {'busbw':>7} {'#wrong':>6}"
    units = f"{'(us)':>10} {'(GB/s)':>7} {'(GB/s)':>7} {'':>6}"
    lines = [
        f" {title}",
        "",
        f"{'':44} {'out-of-place':^33} {'in-place':^33}",
        f"{'size':>11} {'count':>10} {'type':>10} {'redop':>5} {'root':>4} {names} {names}",
        f"{'(B)':>11} {'(elements)':>10} {'':21} {units} {units}",
    ]
    return "\n".join(f"#{line}".rstrip() for line in lines)


def table_row(row: Row) -> str:
    """One line under `table_head`."""
    timings = " ".join(
        f"{each.time_us:10.2f} {each.algbw_gbs:7.2f} {each.busbw_gbs:7.2f} {each.wrong:6}"
        for each in (row.out_of_place, row.in_place)
    )
    return f"{row.bytes:12} {row.count:10} {row.type:>10} {row.op:>5} {row.root:4} {timings}"


def table_foot(rows: Sequence[Row]) -> str:
    """The verdict, and the mean of the bus bandwidths."""
    wrong = sum(row.wrong for row in rows)
    mean = statistics.fmean(
        each.busbw_gbs for row in rows for each in (row.out_of_place, row.in_place)
    )
    return (
        f"# Wrong values      : {wrong} {'FAILED' if wrong else 'OK'}\n"
        f"# Avg bus bandwidth : {mean:.3f} GB/s"
    )


def json_rows(rows: Sequence[Row], common: dict[str, object]) -> str:
    """A list of rows. The figures at a row's top level are in place; `wrong` counts both."""
    records = []
    for row in rows:
        fields = dataclasses.asdict(row)
        in_place = fields.pop("in_place")
        records.append(common | fields | in_place | {"wrong": row.wrong})
    return json.dumps(records, indent=2)

"""How `clique status` looks. Everything is `Text`, so that no name is ever read as markup."""

from typing import Any

from google.protobuf.message import Message
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from clique_client._calls.failure_report import name_ranks
from clique_proto.v1.status_pb2 import CliqueStatus, RankStatus, StatusReply, Vacancy

# In the order of the list: what needs attention comes last, next to the prompt.
_STYLES = {
    CliqueStatus.RUNNING: "green",
    CliqueStatus.FORMING: "cyan",
    CliqueStatus.FAILED: "red",
    CliqueStatus.STALLED: "bold red",
}
_PLACES = {
    RankStatus.HOST_TRANSFER: " in send or recv",
    RankStatus.GPU: " on the GPU",
    RankStatus.GPU_KERNEL: " on the GPU",
    RankStatus.GPU_TRANSFER: " in send or recv on the GPU",
}
_COLUMNS = ("rank", "pid", "state", "device", "latest call", "waits for", "memory", "hits")


def render(reply: StatusReply) -> RenderableType:
    daemon, count = reply.daemon, len(reply.cliques)
    head = Text(f"cliqued: pid {daemon.pid}, up {_span(daemon.uptime_seconds)}, ")
    head.append(f"{count} clique{'s' * (count != 1)}")
    if daemon.problem:
        head.append(f"; NOT SERVING: {daemon.problem}", "bold red")
    parts: list[RenderableType] = [head]
    for clique in sorted(reply.cliques, key=lambda clique: list(_STYLES).index(clique.state)):
        parts += [Text(), _title(clique), Padding(_table(clique), (0, 0, 0, 1), expand=False)]
        parts += map(_vacancy, clique.vacancies)
    return Group(*parts)


def as_dict(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own JSON: every field is there, and 64-bit numbers stay numbers."""

    def plain(value: Any, codes: Any) -> Any:
        if isinstance(value, Message):
            return as_dict(value)
        if codes:
            return codes.values_by_number[value].name.lower()
        return value if isinstance(value, str | int | float) else [plain(v, None) for v in value]

    fields = message.DESCRIPTOR.fields
    return {field.name: plain(getattr(message, field.name), field.enum_type) for field in fields}


def _title(clique: CliqueStatus) -> Text:
    state = CliqueStatus.State.Name(clique.state)
    return Text.assemble(
        (f"'{clique.name}'", "bold"),
        f" of uid {clique.uid}, {_span(clique.age_seconds)} old, ",
        (f"{state}: {clique.summary}" if clique.summary else state, _STYLES[clique.state]),
    )


def _table(clique: CliqueStatus) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 1, 0, 1))
    for column in _COLUMNS:
        table.add_column(column, overflow="fold")
    for rank in clique.ranks:
        culprit = rank.rank in clique.culprits
        state = RankStatus.State.Name(rank.state).lower()
        lookups = rank.export_hits + rank.export_misses
        number = f"{rank.rank}" + f" (place {rank.place})" * (rank.place != rank.rank)
        cells = (
            f"{number} <-" if culprit else number,
            str(rank.pid or "-"),
            state if rank.attached or rank.state != RankStatus.ACTIVE else "detached",
            rank.gpu[:12] or ("cpu" if rank.call else "-"),
            rank.call or "-",
            _wait(rank),
            _memory(rank),
            f"{rank.export_hits}/{lookups}" if lookups else "-",
        )
        table.add_row(*map(Text, cells), style="bold red" if culprit else None)
    return table


def _vacancy(vacancy: Vacancy) -> Text:
    line = Text(f"  place {vacancy.place} is vacant", "yellow")
    if vacancy.wanted:
        who = f"pid {vacancy.pid}" if vacancy.pid else "a process"
        who += f" at {vacancy.address}" * bool(vacancy.address)
        line.append(f": {who} has waited {_span(vacancy.waiting_seconds)} for the ranks to grow")
    return line


def _memory(rank: RankStatus) -> str:
    held = {"": rank.shared_bytes, " GPU": rank.device_bytes, " symmetric": rank.symmetric_bytes}
    return " + ".join(decimal(nbytes) + kind for kind, nbytes in held.items() if nbytes) or "-"


def _wait(rank: RankStatus) -> str:
    if rank.waiting_for:
        place = _PLACES.get(rank.wait, "")
        return f"{name_ranks(rank.waiting_for)}{place}, {_span(rank.waiting_seconds)}"
    return "-"


def _span(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.1f} s"

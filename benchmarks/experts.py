"""Expert dispatch plus combine, beside the same exchange written with all_to_all_single.

Under MPS it is also timed in a graph, beside copying the same bytes.
"""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from rig import flags, job, report
from rig.groups import gloo_group, nccl_group
from rig.timing import captured, use_gpu
from rig.turns import Contender, take_turns

import clique_client as clique

_TARGET = 3.0
_OVER_COPY = 2.0
_BATCHES = 4


class Batch(NamedTuple):
    x: Any
    ids: Any
    weights: Any


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    parser.set_defaults(ranks=4)
    flags.add_device(parser)
    flags.add_mps(parser)
    for name, default in {"tokens": 128, "hidden": 7168, "top-k": 8, "experts": 256}.items():
        parser.add_argument(f"--{name}", type=flags.positive, default=default, help="of the layer")
    parser.add_argument(
        "--peers",
        type=flags.names_from(["gloo", "nccl"]),
        default="gloo,nccl",
        help="whom to compare with; nccl only on the GPU",
    )
    flags.add_seconds(parser, 0.3)
    options = parser.parse_args()
    if options.mps and options.device != "cuda":
        parser.error("--mps needs --device cuda")
    return options


def _driver() -> int:
    options = _options()
    if options.device == "cuda":
        job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=options.mps)


def _batch(options: argparse.Namespace, rank: int, index: int) -> Batch:
    torch.manual_seed(rank * _BATCHES + index)
    weights, ids = torch.rand(options.tokens, options.experts).topk(options.top_k)
    x = torch.randn(options.tokens, options.hidden).bfloat16()
    return Batch(*(tensor.to(options.device) for tensor in (x, ids, weights)))


# Each way gives the dispatched tokens, their counts and the result. The experts change nothing.


def _with_clique(
    exchange: clique.ExpertExchange, codec: str | None, tokens: Any, batch: Batch
) -> Any:
    dispatched = exchange.dispatch(batch.x, batch.ids, out=tokens)
    out = exchange.combine(dispatched.tokens, batch.weights, dispatched, codec=codec)
    return dispatched.tokens, dispatched.counts, out


def _with_torch(group: Any, tokens: Any, batch: Batch) -> Any:
    """A token goes once to each rank that wants it, with its ids in the same message."""
    x, ids, weights = batch
    rank, size, (local, capacity, hidden) = group.rank(), group.size(), tokens.shape

    def exchange(rows: Any, given: list[int], taken: list[int]) -> Any:
        out = rows.new_empty(sum(taken), *rows.shape[1:])
        dist.all_to_all_single(out, rows, taken, given, group=group)
        return out

    chosen = ids // local == torch.arange(size, device=x.device)[:, None, None]
    wanted = chosen.any(2)
    own = torch.stack([wanted.sum(1), chosen.sum((1, 2))], 1)
    theirs = exchange(own, [1] * size, [1] * size)
    tokens_out, choices_out, tokens_in, choices_in = torch.cat([own, theirs], 1).T.tolist()
    labelled = torch.cat([x, ids.short().view(x.dtype)], 1)
    received = exchange(labelled.index_select(0, wanted.nonzero()[:, 1]), tokens_out, tokens_in)
    experts = received[:, hidden:].view(torch.int16).long() - rank * local
    token, k = ((experts >= 0) & (experts < local)).nonzero().T
    expert = experts[token, k]
    arrived = (expert[:, None] == torch.arange(local, device=x.device)).cumsum(0)
    rows = expert * capacity + arrived.gather(1, expert[:, None])[:, 0] - 1
    flat = tokens.view(-1, hidden)
    _put_rows(flat, rows, received[:, :hidden].index_select(0, token))

    answers = exchange(flat.index_select(0, rows), choices_in, choices_out)
    place = (ids // local).flatten().argsort(stable=True).argsort()
    answers = answers.index_select(0, place).view(*ids.shape, hidden)
    out = torch.zeros(x.shape, device=x.device)
    for k in range(ids.shape[1]):
        out.addcmul_(answers[:, k], weights[:, k, None])
    return tokens, arrived[-1], out.bfloat16()


def _put_rows(target: Any, rows: Any, values: Any) -> None:
    """torch copies element by element, so it is given wide ones."""
    wide = torch.int64 if values.shape[1] % 4 == 0 else values.dtype
    target.view(wide).index_copy_(0, rows, values.view(wide))


def _contender(
    way: Callable[[Batch], Any], batches: list[list[Batch]], rank: int, tolerance: float
) -> Contender:
    turns = itertools.cycle(batches)

    def call() -> Any:
        everybody = next(turns)
        return everybody, way(everybody[rank])

    def is_right(made: Any) -> bool:
        everybody, (tokens, counts, out) = made
        x, ids, _ = map(torch.cat, zip(*everybody, strict=True))
        mine = torch.arange(len(tokens), device=x.device) + rank * len(tokens)
        chosen = (ids == mine[:, None, None]).any(2)
        filled = torch.arange(tokens.shape[1], device=x.device) < counts[:, None]
        want = everybody[rank].x.float() * everybody[rank].weights.sum(1, keepdim=True)
        return bool(
            counts.long().equal(chosen.sum(1))
            and tokens[filled].equal(x[chosen.nonzero()[:, 1]])
            and (out.float() - want).norm() <= tolerance * want.norm()
        )

    return Contender(call, is_right)


def _in_graphs(comm: clique.Communicator, ours: Contender, options: argparse.Namespace) -> Any:
    """The floor copies a row for each of a rank's choices there, and then back."""
    rows = _batch(options, comm.rank, 0).x.repeat(options.top_k, 1)
    there, back = torch.empty_like(rows), torch.empty_like(rows)

    copies = {
        "floor:memcpy": lambda: back.copy_(there.copy_(rows)),
        "floor:kernel": lambda: torch.neg(torch.neg(rows, out=there), out=back),
    }

    def graphed(contender: Contender) -> Contender:
        made = []
        replay = captured(lambda: made.extend(contender.call() for _ in range(_BATCHES)))
        return Contender(replay, lambda _: contender.is_right(made[-1]))

    contenders = {"clique": graphed(ours)}
    for name, copy in copies.items():
        contenders[name] = graphed(Contender(copy, rows.equal))
    figures = [
        replace(figure, median_us=figure.median_us / _BATCHES, p99_us=figure.p99_us / _BATCHES)
        for figure in take_turns(comm, "cuda", contenders, options.seconds)
    ]
    return report.Row("in a graph", rows.nbytes, figures, None, _OVER_COPY)


def _rank() -> int:
    options = _options()
    where = use_gpu() + " under MPS" * options.mps if options.device == "cuda" else "the host"
    peers = [peer for peer in options.peers if peer == "gloo" or options.device == "cuda"]
    with clique.init(timeout=120.0) as comm:
        shape = (options.experts, options.hidden, options.tokens, options.top_k)
        exchange = clique.ExpertExchange(comm, *shape)
        batches = [[_batch(options, r, i) for r in range(comm.size)] for i in range(_BATCHES)]
        rows = (options.experts // comm.size, comm.size * options.tokens, options.hidden)
        tokens = torch.empty(rows, dtype=torch.bfloat16, device=options.device)
        ways = {
            "clique:plain": (partial(_with_clique, exchange, None, tokens), 0.002),
            "clique:logfmt10": (partial(_with_clique, exchange, "logfmt10", tokens), 0.0045),
        }
        for peer in peers:
            group = gloo_group(comm) if peer == "gloo" else nccl_group(comm)
            ways[peer] = (partial(_with_torch, group, tokens), 0.002)
        contenders = {
            name: _contender(way, batches, comm.rank, tolerance)
            for name, (way, tolerance) in ways.items()
        }
        figures = take_turns(comm, options.device, contenders, options.seconds)
        lossless = [figure for figure in figures if figure.way != "logfmt10"]
        row = report.Row("both", 2 * options.tokens * options.hidden, lossless, _TARGET)
        graph = _in_graphs(comm, contenders["clique:plain"], options) if options.mps else None
        if comm.rank == 0:
            title = (
                f"Dispatch and combine on {where}: {options.tokens} tokens, hidden "
                f"{options.hidden}, top-{options.top_k} of {options.experts}; {comm.size} ranks"
            )
            columns = ["clique", *peers]
            print(report.comparison_head(title, columns))
            print(report.comparison_row(row, columns))
            encoded = figures[1]
            print(f"with logfmt10 in combine: {encoded.median_us:,.0f}{' WRONG' * encoded.wrong}")
            print(f"exchange buffer: {exchange.nbytes / 2**20:.1f} MiB a rank")
            more = {"logfmt10_us": encoded.median_us, "buffer_bytes": exchange.nbytes}
            if graph:
                print(report.comparison_head("In a graph, beside a copy", ["clique", "floor"]))
                print(report.comparison_row(graph, ["clique", "floor"]))
                print(f"{graph.over_floor:.2f} times the copy, and the target is {_OVER_COPY}")
                more["graph"] = graph.record()
            report.write_json(options.json, {"title": title, **row.record(), **more})
        comm.barrier()
        if dist.is_initialized():
            dist.destroy_process_group()
    return int(any(figure.wrong for figure in [*figures, *(graph.figures if graph else [])]))


if __name__ == "__main__":
    job.main(_driver, _rank)

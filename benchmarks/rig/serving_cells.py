"""The contenders in each cell of `serving.py`'s tables, and how they are timed."""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import clique_client as clique
from rig import report, serving_peers
from rig.serving_peers import Call, FlashInfer, Norm, Vllm
from rig.timing import captured

_CALLS = 32
_LAYERS = 16
_EPS = 1e-6
# Long enough for the host to queue a graph, or all the eager calls.
_SLEEP_CYCLES = {True: 600_000, False: 4_000_000}


class Way(NamedTuple):
    """`refill` writes the inputs. After `burst`, each tensor of `checks` should be its partner."""

    refill: Call
    burst: Call
    checks: list[tuple[Any, Any]]


class Cell(NamedTuple):
    label: str
    nbytes: int
    target: float
    ways: dict[str, Way]  # by contender, or by that and its setting after a colon


def _random(*shape: int) -> Any:
    """The same on all ranks."""
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def _repeated(call: Call) -> None:
    for _ in range(_CALLS):
        call()


def _normalised(residual: Any, weight: Any) -> Any:
    return torch.rms_norm(residual.float(), weight.shape, weight.float(), _EPS).bfloat16()


class Cells:
    """The contenders for each cell of each table."""

    def __init__(self, comm: clique.Communicator, options: argparse.Namespace) -> None:
        self._comm, self._options = comm, options
        torch.manual_seed(0)
        most = 2 * max(options.tokens) * max(options.hidden)
        self._vllm = self._set_up("vllm", Vllm, max(most, *options.sizes))
        self._flashinfer = self._set_up("flashinfer", FlashInfer, most)

    def _set_up(self, name: str, kind: Any, most_bytes: int) -> Any:
        """The peer, or None on all ranks if any of them fails to build it or to make it."""
        made = None
        for step in (lambda _: kind.build(), lambda module: kind(self._comm, module, most_bytes)):
            try:
                if self._comm.size not in serving_peers.RANKS:
                    raise ValueError(f"it takes {serving_peers.RANKS} ranks")
                made = step(made)
            except Exception as error:
                made = None
                print(f"rank {self._comm.rank}: {name} is NOT RUN: {error!r}", flush=True)
            if self._comm.all_reduce(np.array([made is None], np.int32))[0]:
                return None
        return made

    def graph(self) -> Iterator[Cell]:
        for hidden in self._options.hidden:
            for tokens in self._options.tokens:
                ways = self._all_reduce(tokens, hidden, self._flashinfer)
                yield Cell(f"{tokens} x {hidden}", 2 * tokens * hidden, 1.0, ways)

    def queued(self) -> Iterator[Cell]:
        for size in self._options.sizes:
            yield Cell("", size, 1.5 if size == 16 << 20 else 1.0, self._all_reduce(1, size // 2))

    def fused(self) -> Iterator[Cell]:
        for hidden in self._options.hidden:
            for tokens in self._options.tokens:
                target = {2: 1.25, 4: 1.1}.get(self._comm.size, 1.0) if tokens <= 32 else 1.0
                ways = self._fused(tokens, hidden)
                yield Cell(f"{tokens} x {hidden}", 2 * tokens * hidden, target, ways)

    def block(self) -> Iterator[Cell]:
        rank, size = self._comm.rank, self._comm.size
        for hidden in self._options.hidden:
            # Together they are far larger than the cache, as a model's weights are.
            layers = [
                (_random(2, hidden // size, hidden) * hidden**-0.5).roll(rank, 2)
                for _ in range(_LAYERS)
            ]
            layers = [(up.T, down.view(hidden, -1).T) for up, down in layers]
            for tokens in self._options.tokens:
                ways = self._block(tokens, hidden, layers)
                yield Cell(f"{tokens} x {hidden}", 2 * tokens * hidden, 1.0, ways)

    def _all_reduce(
        self, tokens: int, hidden: int, flashinfer: FlashInfer | None = None
    ) -> dict[str, Way]:
        inputs, x, out = _random(self._comm.size, tokens, hidden), *_blank(2, tokens, hidden)
        checks = [(out, inputs.float().sum(0))]

        def way(x: Any, call: Call) -> Way:
            def refill() -> None:
                x.copy_(inputs[self._comm.rank])
                out.zero_()

            return Way(refill, partial(_repeated, call), checks)

        ways = {"clique": way(x, partial(self._comm.all_reduce, x, out=out))}
        if self._vllm:
            registered = self._vllm.x[: x.numel()].view_as(x)
            ways["vllm"] = way(registered, self._vllm.all_reduce(registered, out))
        if flashinfer:
            for name, call in flashinfer.ways(x, out, None).items():
                ways[f"flashinfer:{name}"] = way(x, call)
        return ways

    def _fused(self, tokens: int, hidden: int) -> dict[str, Way]:
        inputs, first = _random(self._comm.size, tokens, hidden), _random(tokens, hidden)
        x, out, residual, apart = _blank(4, tokens, hidden)
        weight, total = _random(hidden), inputs.float().sum(0).bfloat16()
        once, last = first + total, first.clone()
        _repeated(partial(last.add_, total))

        def refill() -> None:
            x.copy_(inputs[self._comm.rank])
            residual.copy_(first)
            out.zero_()

        ways = {}
        # Back to back, FlashInfer's would read a residual that the call before may still write.
        norm = Norm(residual, apart, weight, _EPS)
        for name, call in self._tails(x, out, norm).items():
            got, want = (apart, once) if name.startswith("flashinfer") else (residual, last)
            checks = [(got, want), (out, _normalised(want, weight))]
            ways[name] = Way(refill, partial(_repeated, call), checks)
        return ways

    def _block(self, tokens: int, hidden: int, layers: list[tuple[Any, Any]]) -> dict[str, Way]:
        first, weight = _random(tokens, hidden), 1 + _random(hidden) / 8
        x, residual = _blank(2, tokens, hidden)
        (inner,) = _blank(1, tokens, hidden // self._comm.size)

        def refill() -> None:
            x.copy_(first)
            residual.copy_(first)

        def burst(tail: Call) -> None:
            for up, down in layers:
                torch.mm(torch.mm(x, up, out=inner), down, out=x)
                tail()

        refill()
        burst(lambda: x.copy_(_normalised(residual.add_(self._comm.all_reduce(x)), weight)))
        checks = [(x, x.clone()), (residual, residual.clone())]
        tails = self._tails(x, x, Norm(residual, residual, weight, _EPS))
        return {name: Way(refill, partial(burst, tail), checks) for name, tail in tails.items()}

    def _tails(self, x: Any, out: Any, norm: Norm) -> dict[str, Call]:
        comm, given = self._comm, None if out is x else out
        operands = (norm.residual, norm.weight, norm.eps)
        tails: dict[str, Call] = {"clique": partial(comm.all_reduce_norm, x, *operands, out=given)}
        if self._flashinfer:
            local = self._flashinfer.add_and_norm
            tails["unfused"] = lambda: local(comm.all_reduce(x, out=given), *operands)
            for name, call in self._flashinfer.ways(x, out, norm).items():
                tails[f"flashinfer:{name}"] = call
        return tails


def _blank(count: int, *shape: int) -> list[Any]:
    return [torch.zeros(shape, device="cuda", dtype=torch.bfloat16) for _ in range(count)]


def measure(comm: clique.Communicator, table: str, cell: Cell, turns: int) -> report.Row:
    """The contenders take turns. A sample is the slowest rank's mean over one burst."""
    graph, calls = table != "queued", _LAYERS if table == "block" else _CALLS
    tolerance = 0.05 if table in ("block", "fused") else 0.01

    def settle() -> None:
        torch.cuda.synchronize()
        comm.barrier()

    bursts: dict[str, Callable[[], object]] = {}
    for name, way in cell.ways.items():
        way.refill()
        settle()
        way.burst()
        settle()
        bursts[name] = captured(way.burst) if graph else way.burst

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = np.zeros((len(bursts), turns + 1))
    wrong = np.zeros(len(bursts), np.int64)
    for turn in range(turns + 1):
        for index, (name, way) in enumerate(cell.ways.items()):
            way.refill()
            settle()
            torch.cuda._sleep(_SLEEP_CYCLES[graph])
            comm.barrier(device="cuda")
            start.record()
            bursts[name]()
            end.record()
            settle()
            times[index, turn] = start.elapsed_time(end) * 1e3 / calls
            for got, want in way.checks:
                wrong[index] += not (got.float() - want).abs().max() <= tolerance * want.abs().max()
    samples = comm.all_reduce(times, "max")[:, 1:].tolist()
    figures = [
        report.Figure(*name.partition(":")[::2], statistics.median(us), max(us), turns, errors, "")
        for name, us, errors in zip(bursts, samples, comm.all_reduce(wrong).tolist(), strict=True)
    ]
    return report.Row(cell.label, cell.nbytes, figures, cell.target)

"""LogFMT-10: the rates of encode and decode, and all-reduce with and without it."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import torch
from rig import flags, job, report
from rig.timing import use_gpu
from rig.turns import Contender, take_turns

import clique_client as clique
from clique_client import logfmt
from clique_client._cli.sizes import format_size

_HOST_GBS = 2.0
_SHARE_OF_COPY = 0.5
# The standard deviation and the limit. The second casts about half of the groups.
_DATA = {"all cast": (1.0, math.inf), "mixed": (0.35, 1.0)}


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_device(parser)
    flags.add_sizes(parser, "1M,64M")
    flags.add_mps(parser)
    flags.add_seconds(parser, 0.1)
    return parser.parse_args()


def _driver() -> int:
    options = _options()
    if options.device == "cuda":
        job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=options.mps)


def _gaussian(nbytes: int, device: str, seed: int, deviation: float = 1.0) -> Any:
    torch.manual_seed(seed)
    # Drawn as bfloat16, the values would be only roughly Gaussian.
    return torch.empty(nbytes // 2, device=device).normal_(0, deviation).bfloat16()


def _within(tolerance: float, want: Any) -> Callable[[Any], bool]:
    return lambda got: bool((got.float() - want).norm() <= tolerance * want.norm())


def _rates(alone: clique.Communicator, options: argparse.Namespace) -> list[dict[str, Any]]:
    """On the host, GB/s of bfloat16. On the GPU, GB/s read and written, beside a copy's."""
    on_gpu, rows = options.device == "cuda", []
    print(f"\nLogFMT-10 alone, GB/s {'read and written' if on_gpu else 'of bfloat16 on one core'}")
    for nbytes in [*options.sizes, *[1 << 30] * on_gpu]:
        for kind, (deviation, limit) in _DATA.items():
            x = _gaussian(nbytes, options.device, 0, deviation)
            x = x if on_gpu else x.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
            wire, right = logfmt.encode(x, limit), _within(0.0036, _floats(x))
            decode = partial(logfmt.decode, count=len(x), limit=limit)
            contenders = {
                "encode": Contender(
                    partial(logfmt.encode, x, limit),
                    lambda made, right=right, decode=decode: right(_floats(decode(made))),
                ),
                "decode": Contender(
                    partial(decode, wire), lambda made, right=right: right(_floats(made))
                ),
            }
            moved = dict.fromkeys(contenders, nbytes)
            if on_gpu:
                contenders["copy"] = Contender(partial(torch.empty_like(x).copy_, x), x.equal)
                moved = {"encode": nbytes + len(wire), "decode": 2 * nbytes + len(wire)}
                moved["copy"] = 2 * nbytes
            figures = take_turns(alone, options.device, contenders, options.seconds)
            rates = {f.contender: moved[f.contender] / f.median_us / 1e3 for f in figures}
            target = _SHARE_OF_COPY * rates["copy"] if on_gpu else _HOST_GBS
            verdict = "met" if min(rates["encode"], rates["decode"]) >= target else "MISSED"
            verdict = "WRONG" if any(figure.wrong for figure in figures) else verdict
            cells = "".join(f"{name:>8} {rate:7.1f}" for name, rate in rates.items())
            print(f"{format_size(nbytes):>8} {kind:9}{cells}   target {target:.1f}  {verdict}")
            rows.append(
                {"bytes": nbytes, "data": kind, **rates, "target": target, "verdict": verdict}
            )
    return rows


def _floats(array: Any) -> Any:
    return array.float() if torch.is_tensor(array) else torch.from_numpy(array.astype("f4"))


def _all_reduce(comm: clique.Communicator, options: argparse.Namespace) -> list[dict[str, Any]]:
    rows, columns = [], ["clique", "without"]
    title = f"bfloat16 all-reduce with the codec, beside Clique without it; {comm.size} ranks"
    lines = [report.comparison_head(title, columns)]
    for nbytes in options.sizes:
        inputs = [_gaussian(nbytes, options.device, rank) for rank in range(comm.size)]
        x, right = inputs[comm.rank], _within(0.0057, sum(each.float() for each in inputs))
        call = partial(comm.all_reduce, x, out=torch.empty_like(x))
        contenders = {
            "clique": Contender(partial(call, codec="logfmt10"), right),
            "without": Contender(call, right),
        }
        figures = take_turns(comm, options.device, contenders, options.seconds)
        row = report.Row("all_reduce", nbytes, figures, None)
        lines.append(report.comparison_row(row, columns))
        rows.append(row.record())
    if comm.rank == 0:
        print("\n".join(lines))
    return rows


def _rank() -> int:
    options = _options()
    if options.device == "cuda":
        use_gpu()
    with clique.init(timeout=120.0) as comm:
        rates = []
        if alone := comm.split_strided(0, 1, 1):
            with alone:
                rates = _rates(alone, options)
        rows = _all_reduce(comm, options)
        if comm.rank == 0:
            report.write_json(options.json, {"rates": rates, "all_reduce": rows})
    return int(any(row["verdict"].startswith("WRONG") for row in rates + rows))


if __name__ == "__main__":
    job.main(_driver, _rank)

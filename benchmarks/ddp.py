"""A DistributedDataParallel step of a GPT-2-sized model: the clique backend beside Gloo, and
beside a floor whose hook communicates nothing."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from rig import flags, job, report
from rig.groups import clique_group, gloo_group
from rig.timing import use_gpu

import clique_client as clique

_TARGET, _OVER_FLOOR = 1.5, 1.05
_WORDS, _WIDTH, _HEADS = 50304, 768, 12  # GPT-2's, its vocabulary padded to a multiple of 128
_WARM_UP = 3  # DDP rebuilds its buckets in the second step


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_device(parser)
    flags.add_mps(parser)
    parser.set_defaults(device="cuda")
    for flag, default, text in [
        ("--layers", 12, "transformer blocks"),
        ("--batch", 8, "sequences a rank"),
        ("--length", 1024, "tokens a sequence"),
        ("--steps", 7, "timed steps of each backend"),
    ]:
        parser.add_argument(flag, type=flags.positive, default=default, help=text)
    return parser.parse_args()


def _model(options: argparse.Namespace) -> Any:
    import torch
    from torch import nn

    class Gpt(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words = nn.Parameter(torch.randn(_WORDS, _WIDTH) * 0.02)
            self.places = nn.Parameter(torch.randn(options.length, _WIDTH) * 0.02)
            self.blocks = nn.ModuleList(
                nn.TransformerEncoderLayer(
                    _WIDTH, _HEADS, 4 * _WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(options.layers)
            )
            self.norm = nn.LayerNorm(_WIDTH)
            self.mask = nn.Transformer.generate_square_subsequent_mask(
                options.length, self.words.device
            )

        def forward(self, text: Any) -> Any:
            x = nn.functional.embedding(text[:, :-1], self.words) + self.places
            for block in self.blocks:
                x = block(x, self.mask, is_causal=True)
            logits = nn.functional.linear(self.norm(x), self.words)
            return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())

    torch.manual_seed(0)
    with torch.device(options.device):
        return Gpt()


def _trainer(options: argparse.Namespace, group: Any, is_floor: bool) -> Callable[[Any], float]:
    """Gives a function that makes a whole step, and returns its loss."""
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    model = torch.nn.parallel.DistributedDataParallel(
        _model(options), process_group=group, gradient_as_bucket_view=True
    )
    if is_floor:
        model.register_comm_hook(None, noop_hook)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def step(text: Any) -> float:
        with torch.autocast(options.device, torch.bfloat16, enabled=options.device == "cuda"):
            loss = model(text)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return float(loss.detach())

    return step


def _driver() -> int:
    options = _options()
    if options.device == "cuda":
        job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=options.mps)


def _measure(
    options: argparse.Namespace, comm: clique.Communicator, groups: dict[str, Any]
) -> list[report.Figure]:
    import torch

    trainers = {name: _trainer(options, group, name == "floor") for name, group in groups.items()}
    times: dict[str, list[float]] = {name: [] for name in groups}
    wrong = 0
    torch.manual_seed(comm.rank + 1)
    for step in range(_WARM_UP + options.steps):
        # Few words, so that the loss falls fast and wrong gradients would show.
        text = torch.randint(512, (options.batch, options.length + 1), device=options.device)
        losses = {}
        for name in sorted(groups, reverse=step % 2 == 1):
            comm.barrier()
            start = time.perf_counter()
            losses[name] = trainers[name](text)
            times[name].append((time.perf_counter() - start) * 1e6)
        wrong += not abs(losses["clique"] / losses["gloo"] - 1) < 1e-2
    (wrong,) = comm.all_reduce(np.array([wrong]), "max").tolist()
    figures = []
    for name in groups:
        slowest = comm.all_reduce(np.array(times[name][_WARM_UP:]), "max").tolist()
        middle, note = statistics.median(slowest), f"last loss {losses[name]:.4f}"
        figures.append(report.Figure(name, "", middle, max(slowest), len(slowest), wrong, note))
    return figures


def _rank() -> int:
    import torch.distributed as dist
    from rig.allocators import each_allocator

    options, tables = _options(), []
    place = f"one {use_gpu()}{' under MPS' * options.mps}" if options.device == "cuda" else "a CPU"
    with clique.init(timeout=120.0) as comm:
        ours = clique_group(comm)
        groups = {"clique": ours, "floor": ours, "gloo": gloo_group(comm)}
        for allocator in each_allocator(comm, options.device):
            figures = _measure(options, comm, groups)
            if comm.rank == 0:
                tables.append(_show(options, f"{place}, with {allocator}", figures))
                report.write_json(options.json, {"tables": tables, "not_run": {}})
            if figures[0].wrong:
                return 1
        comm.barrier()
        dist.destroy_process_group()
    return 0


def _show(options: argparse.Namespace, place: str, figures: list[report.Figure]) -> dict[str, Any]:
    parameters = sum(each.numel() for each in _model(options).parameters())
    title = (
        f"A DDP step of {parameters / 1e6:.0f} M parameters, {options.batch} x {options.length} "
        f"tokens a rank, on {place}; {options.ranks} ranks"
    )
    row = report.Row("ddp step", 4 * parameters, figures, _TARGET, _OVER_FLOOR)
    columns = [figure.contender for figure in figures]
    print(report.comparison_head(title, columns), report.comparison_row(row, columns), sep="\n")
    notes = [f"{figure.contender}: {figure.note}" for figure in figures]
    print(f"{row.over_floor:.3f} times the floor", *notes, sep="; ", flush=True)
    return {"title": title, "ranks": options.ranks, "rows": [row.record()]}


if __name__ == "__main__":
    job.main(_driver, _rank)

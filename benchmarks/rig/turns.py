"""Times a few calls of any kind in turns, by the wall clock."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

import clique_client as clique
from rig.report import Figure

_TURNS = 7
_MOST_CALLS_A_TURN = 200


class Contender(NamedTuple):
    call: Callable[[], Any]
    is_right: Callable[[Any], bool]  # given what the last call returned


def take_turns(
    comm: clique.Communicator, device: str, contenders: Mapping[str, Contender], seconds: float
) -> list[Figure]:
    """A sample is the slowest rank's mean over one turn's calls, up to the end of its GPU work.
    A name is a contender's, or that and a way after a colon."""
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    wrong = dict.fromkeys(contenders, 0)

    def turn(name: str, calls: int) -> float:
        finish()
        comm.barrier()
        start = time.perf_counter()
        for _ in range(calls - 1):
            contenders[name].call()
        result = contenders[name].call()
        finish()
        elapsed = time.perf_counter() - start
        comm.barrier()  # a check must not take the GPU or a core from a rank that is still timed
        outcome = np.array([elapsed / calls, not contenders[name].is_right(result)])
        slowest, any_wrong = comm.all_reduce(outcome, "max")
        wrong[name] += int(any_wrong)
        return float(slowest)

    once = {name: min(turn(name, 1), turn(name, 1)) for name in contenders}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_TURNS):
        for name in contenders:
            calls = min(max(int(seconds / _TURNS / once[name]), 1), _MOST_CALLS_A_TURN)
            samples[name].append(turn(name, calls) * 1e6)
    return [
        Figure(*name.partition(":")[::2], statistics.median(us), max(us), _TURNS, wrong[name], "")
        for name, us in samples.items()
    ]

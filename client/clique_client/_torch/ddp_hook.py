"""A DDP communication hook that averages gradients with a codec."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from clique_client._calls.codec_options import LogFMT10
from clique_client._communicator import Communicator
from clique_client._torch.group import Group
from clique_client._torch.runner import Runner


def make(codec: LogFMT10 | None) -> Callable[[Any, Any], Any]:
    runner_of = functools.cache(Runner)

    # DDP insists on these names and annotations.
    def logfmt10_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        owner = dist.group.WORLD if state is None else state
        if not isinstance(owner, Group | Communicator):
            raise TypeError(
                "the hook's state must be a Communicator or a process group with the clique "
                f"backend, or None if the default group has it; got {owner!r}"
            )
        runner = owner._runner if isinstance(owner, Group) else runner_of(owner)
        options, gradients = c10d.AllreduceOptions(), bucket.buffer()
        options.asyncOp = True
        work = runner.run(options, [gradients], (), _average, gradients, codec)
        return work.get_future().then(lambda future: future.value()[0])

    return logfmt10_hook


def _average(comm: Communicator, gradients: torch.Tensor, codec: LogFMT10 | None) -> None:
    rounded = gradients.bfloat16()
    comm.all_reduce(rounded, "avg", codec=codec)
    if rounded is not gradients:
        gradients.copy_(rounded)

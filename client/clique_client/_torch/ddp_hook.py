"""A DDP communication hook that averages gradients with a codec."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from clique_client._calls.codec_options import LogFMT10
from clique_client._communicator import Communicator
from clique_client._torch.collectives import Tensors
from clique_client._torch.methods import Methods
from clique_client._torch.runner import NO_TIMEOUT, Runner


def make(codec: LogFMT10 | None) -> Callable[[Any, Any], Any]:
    runner_of = functools.cache(Runner)

    # DDP insists on these names and annotations.
    def logfmt10_hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        owner, gradients = dist.group.WORLD if state is None else state, bucket.buffer()
        runner = runner_of(owner) if isinstance(owner, Communicator) else None
        if isinstance(owner, dist.ProcessGroup):
            backend = owner._get_backend(gradients.device)
            if isinstance(backend, Methods):
                runner = backend._member.runners[-gradients.is_cuda]
        if runner is None:
            raise TypeError(
                "the hook's state must be a Communicator or a process group with the clique "
                f"backend, or None if the default group has it; got {owner!r}"
            )
        work = runner.run(True, NO_TIMEOUT, _average, [gradients], (), [codec])
        return work.get_future().then(lambda future: future.value()[0])

    return logfmt10_hook


def _average(comm: Communicator, tensors: Tensors, _: Tensors, codec: LogFMT10 | None) -> None:
    (gradients,) = tensors
    rounded = gradients.bfloat16()
    comm.all_reduce(rounded, "avg", codec=codec)
    if rounded is not gradients:
        gradients.copy_(rounded)

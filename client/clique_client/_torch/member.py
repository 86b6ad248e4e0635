"""A rank's part in one process group: what the ProcessGroup and the Backend both stand on."""

import dataclasses
import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from clique_client._calls import checks
from clique_client._communicator import Communicator
from clique_client._core.errors import CliqueError
from clique_client._core.threads import Worker
from clique_client._multinode.bootstrap import meet
from clique_client._torch.runner import HIGH_PRIORITY, Runner
from clique_client._torch.work import Finished

_DEFAULT_TIMEOUTS = (datetime.timedelta(minutes=30), datetime.timedelta(minutes=10))  # torch's


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a group hands down to those that are made from it."""

    timeout: datetime.timedelta
    priority: int = HIGH_PRIORITY
    name: str = "clique"  # or that of the backend that it replaces
    device: Any = None  # the GPU that it is bound to
    names_devices: bool = False  # as "cpu:gloo,cuda:nccl" does

    def with_options(self, options: Any) -> "Settings":
        """Of torch's `pg_options`, these two apply. The others tune other backends."""
        timeout = getattr(options, "_timeout", None)
        if self.timeout not in _DEFAULT_TIMEOUTS or timeout in (None, *_DEFAULT_TIMEOUTS):
            timeout = self.timeout
        is_high = getattr(options, "is_high_priority_stream", self.priority)
        return dataclasses.replace(self, timeout=timeout, priority=HIGH_PRIORITY * bool(is_high))


class Member:
    """Calls on CPU tensors and on CUDA tensors are two sequences, so that two threads may make them
    at once. Each has a clique of its own, unless no rank has a GPU.

    `plain` is a ProcessGroup of torch's own, with the backends of devices that are not Clique's.
    """

    def __init__(self, store: Any, rank: int, size: int, settings: Settings, plain: Any) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.settings, self.plain = settings, plain
        self.on_host: Runner | None = None
        self.on_gpu: Runner | None = None
        self.runners: list[Runner] = []
        self.calls = 0
        self.coalesced: list[Finished] | None = None
        self.profiler_thread = Worker("clique-profiler")

    def join(self, store: Any, timeout: datetime.timedelta | None = None) -> "Member":
        """Only the group's own ranks are asked to make it, so they meet in a store."""
        seconds = checks.seconds((timeout or self.settings.timeout).total_seconds())
        others = {device.type for device in self.plain._device_types}
        keys = [f"GPUs of {rank}" for rank in range(self.size)]
        store.set(keys[self.rank], str(torch.cuda.device_count()))
        comms = [meet(store, self.rank, self.size, seconds)]
        try:
            if not others and any(map(int, store.multi_get(keys))):
                comms.append(meet(dist.PrefixStore("gpu", store), self.rank, self.size, seconds))
        except BaseException:
            comms[0].close()
            raise
        for comm in comms:
            comm.timeout = self.settings.timeout.total_seconds()
            if not comm._spans_nodes:
                comm._open().session.holds_arrays = False
        self.runners = [Runner(comm, self.settings.priority) for comm in comms]
        self.on_host = None if "cpu" in others else self.runners[0]
        self.on_gpu = None if "cuda" in others else self.runners[-1]
        if self.settings.device is not None:
            self.runners[-1].device = self.settings.device.index
        return self

    def part(
        self, store: Any, ranks: Sequence[int], settings: Settings, plain: Any = None
    ) -> "Member":
        """The group of some of the ranks, each of which calls this."""
        rank, size = list(ranks).index(self.rank), len(ranks)
        plain = plain or dist.ProcessGroup(store, rank, size)
        return Member(store, rank, size, settings, plain).join(store)

    def others(self, is_cuda: bool) -> Any:
        """For a call that has no runner."""
        if torch.device("cuda" if is_cuda else "cpu") not in self.plain._device_types:
            raise CliqueError("a group with enable_reconfigure has no peers until _reconfigure")
        return self.plain

    def barrier_runner(self, device: Any) -> Runner | None:
        """A barrier belongs to a device only if the group names a backend for each. Otherwise
        ranks need not agree on it, and it must not disturb a thread's calls on CPU tensors."""
        is_on_host = self.settings.names_devices and (device is None or device.type == "cpu")
        return self.on_host if is_on_host else self.on_gpu

    def barrier(self, runner: Runner, options: Any) -> Finished:
        """As with NCCL, a rank arrives when the work on its current stream has ended."""
        gpu = self.runners[-1]
        device = options.device_ids[0] if options.device_ids else gpu.device
        earlier = []
        if device is not None and torch.cuda.is_initialized():
            earlier.append(torch.cuda.current_stream(device).record_event().synchronize)
            if gpu.side:
                earlier.append(gpu.side.stream.record_event().synchronize)
        if not options.asyncOp:
            earlier.append(self.runners[0].drain)

        def arrive(comm: Communicator, *_: object) -> None:
            for wait in earlier:
                wait()
            for each in self.runners:
                each.comm._raise_if_failed()
            comm.barrier()

        return runner.run(options.asyncOp, options.timeout, arrive, (), (), ())

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        for runner in self.runners:
            runner.comm.timeout = timeout.total_seconds()
        self.settings = dataclasses.replace(self.settings, timeout=timeout)
        self.plain.set_timeout(timeout)

    def abort(self, reason: str) -> None:
        for runner in self.runners:
            runner.abort(reason)

    def close(self) -> None:
        for runner in self.runners:
            runner.close()
        self.profiler_thread.stop()

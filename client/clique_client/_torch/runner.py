"""Decides where a group's call runs: in its caller, on a side stream, or in the background."""

import contextlib
import copy
import datetime
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from clique_client._communicator import Communicator
from clique_client._core import process_state
from clique_client._core.backlog import Backlog
from clique_client._core.errors import CLOSED, CliqueError
from clique_client._runtime import cuda_driver
from clique_client._torch.work import Finished, InBackground, InUse, OnStream, timing_out_after
from clique_kernels._host import count_submission

_UNSET = datetime.timedelta(0)  # torch's own mark is -1 ms


class Runner:
    def __init__(self, comm: Communicator) -> None:
        self.device: Any = None  # the GPU that the group is known to use
        self._comm = comm
        self._backlog = Backlog(self.abort)
        self._stream: Any = None
        self._told = False  # a failure has reached the program

    def run(
        self,
        options: Any,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        function: Callable[..., None],
        *arguments: object,
    ) -> Finished:
        """Make the blocking call `function(comm, *arguments)` as the options ask."""
        job: Callable[[], None] = functools.partial(self._make, function, arguments)
        if (timeout := options.timeout) > _UNSET:
            job = functools.partial(self._within, timeout.total_seconds(), job)
        first = outputs[0] if outputs else inputs[0] if inputs else None
        device = first.device if first is not None and first.is_cuda else None
        self.device = device or self.device
        if not options.asyncOp:
            self._backlog.drain()
            try:
                job()
            except CliqueError:
                self._note_told()
                raise
            return Finished(outputs)
        if device is None:
            return self._in_background(outputs, job)

        stream = self._side_stream()
        mark = cuda_driver().runtime(device.index).native().mark
        ready = mark(torch.cuda.current_stream(device).cuda_stream)

        def queue() -> None:
            ready.hold(stream.cuda_stream)
            with torch.cuda.stream(stream):
                job()

        def queue_and_finish() -> None:
            torch.cuda.set_device(device)  # or the background thread makes a context on GPU 0
            queue()
            stream.synchronize()

        if self._comm._spans_nodes:  # where a call holds up its thread until the data has crossed
            return self._in_background(outputs, queue_and_finish)
        self._backlog.drain()
        in_use = InUse((*outputs, *inputs), stream)
        queue()
        return OnStream(outputs, self._comm, in_use, mark(stream.cuda_stream))

    def barrier(self, options: Any) -> Finished:
        """As with NCCL, a rank arrives when the work on its current stream has ended."""
        device = torch.device("cuda", options.device_ids[0]) if options.device_ids else self.device
        if device is None:
            return self.run(options, (), (), _barrier, ())
        ready = torch.cuda.current_stream(device).record_event()
        return self.run(options, (), (), _barrier, (ready, self._stream))

    def refuse(self, error: BaseException) -> None:
        """In the place of a call that raised before it reached the communicator."""
        if self._backlog.idle() or not isinstance(error, Exception):
            self._comm._refuse(error)
        else:
            count_submission()
            self._backlog.submit(functools.partial(self._comm._refuse, error))

    def abort(self, reason: str) -> None:
        self._note_told()
        with contextlib.suppress(CliqueError):  # it has failed or closed already
            self._comm.abort(reason)

    def close(self) -> None:
        with contextlib.suppress(CliqueError):  # in a forked child
            self._backlog.drain()
        self._backlog.stop()
        self._comm.close()

    def _in_background(self, outputs: Sequence[Tensor], job: Callable[[], None]) -> Finished:
        def run() -> None:
            try:
                job()
            except CliqueError as error:
                if not self._told and str(error) != CLOSED:
                    process_state.unreported.setdefault(self, copy.copy(error))
                raise

        return InBackground(outputs, self._comm, self._backlog.submit(run), self._note_told)

    def _note_told(self) -> None:
        self._told = True
        process_state.unreported.pop(self, None)

    def _make(self, function: Callable[..., None], arguments: Sequence[object]) -> None:
        with self._comm._refusing():
            function(self._comm, *arguments)

    def _side_stream(self) -> Any:
        if self._stream is None or self._stream.device != self.device:
            # Peers wait for this work, so it goes ahead of the compute that it overlaps.
            self._stream = torch.cuda.Stream(self.device, priority=-1)
        return self._stream

    def _within(self, seconds: float, job: Callable[[], None]) -> None:
        with timing_out_after(self._comm, seconds):
            job()


def _barrier(comm: Communicator, earlier: Sequence[Any]) -> None:
    for event_or_stream in earlier:
        if event_or_stream is not None:
            event_or_stream.synchronize()
    comm.barrier()

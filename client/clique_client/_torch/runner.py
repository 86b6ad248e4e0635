"""One sequence of a group's calls. Decides where each runs: in its caller, on a side stream, or in
the background."""

import contextlib
import copy
import datetime
import functools
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from clique_client._communicator import Communicator
from clique_client._core import process_state
from clique_client._core.backlog import Backlog
from clique_client._core.errors import CLOSED, CliqueError
from clique_client._gpu.plan import Barrier
from clique_client._torch import events
from clique_client._torch.streams import InUse, SideStream
from clique_client._torch.untraced import untraced
from clique_client._torch.work import Finished, InBackground, OnStream, timing_out_after
from clique_kernels._host import count_submission

HIGH_PRIORITY = -1  # peers wait for a side stream's work, so it goes ahead of the compute
NO_TIMEOUT = datetime.timedelta(0)  # torch's own mark is -1 ms


@untraced
class _Returned(Finished):
    """For all blocking calls. NCCL gives them none, and making one is a tenth of their time."""

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return True


_RETURNED = _Returned(())


class Runner:
    def __init__(self, comm: Communicator, priority: int = HIGH_PRIORITY) -> None:
        self.comm = comm
        self.device: int | None = None  # the GPU that it is known to use
        self.side: SideStream | None = None
        self._priority = priority
        self._backlog: Backlog = Backlog(self.abort)
        self._has_backlog = False
        self._is_time_sliced: bool | None = False if comm._spans_nodes else None  # until it knows
        self._told = False  # a failure has reached the program

    def run(
        self,
        async_op: bool,
        timeout: datetime.timedelta,
        function: Callable[..., None],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        parameters: Sequence[object],
    ) -> Finished:
        """Makes the blocking call `function(comm, outputs, inputs, *parameters)`."""
        if timeout > NO_TIMEOUT:
            function = functools.partial(_within, timeout.total_seconds(), function)
        if async_op:
            return self._start(function, outputs, inputs, parameters)
        if self._has_backlog:
            self._backlog.drain()
        try:
            function(self.comm, outputs, inputs, *parameters)
        except CliqueError:
            self._note_told()
            raise
        if self._is_time_sliced is None and self.device is not None:
            self._learn_placement((*outputs, *inputs))
        return _RETURNED

    def refuse(self, error: BaseException) -> None:
        """In the place of a call that raised before it reached the communicator."""
        if self._backlog.idle() or not isinstance(error, Exception):
            self.comm._refuse(error)
        else:
            count_submission()
            self._backlog.submit(functools.partial(self.comm._refuse, error))

    def drain(self) -> None:
        self._backlog.drain()

    def abort(self, reason: str) -> None:
        self._note_told()
        with contextlib.suppress(CliqueError):  # it has failed or closed already
            self.comm.abort(reason)

    def close(self) -> None:
        with contextlib.suppress(CliqueError):  # in a forked child
            self._backlog.drain()
        self._backlog.stop()
        self.comm.close()

    def _start(
        self,
        function: Callable[..., None],
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        parameters: Sequence[object],
    ) -> Finished:
        comm, tensors = self.comm, (*outputs, *inputs)
        call = functools.partial(function, comm, outputs, inputs, *parameters)
        if not tensors or (device := tensors[0].get_device()) < 0:
            return self._in_background(outputs, call)

        side = self.side
        if side is None or side.device != device:
            side = self.side = SideStream(device, self._priority)
        ready = side.mark(caller := side.current(device))
        if comm._spans_nodes:  # where a call holds up its thread until the data has crossed

            def queue_and_finish() -> None:
                torch.cuda.set_device(device)  # or the background thread makes a context on GPU 0
                ready.hold(side.handle)
                side.run(call)
                side.stream.synchronize()

            return self._in_background(outputs, queue_and_finish)
        if self._has_backlog:
            self._backlog.drain()
        in_use = InUse(tensors, side, caller)
        ready.hold(side.handle)
        side.run(call)
        if self._is_time_sliced is None:
            self._learn_placement(tensors)
        side.is_time_sliced = bool(self._is_time_sliced)
        return OnStream(outputs, comm, in_use, side.mark(side.handle))

    def _learn_placement(self, tensors: Sequence[Tensor]) -> None:
        """After a call on them. The first on the GPU has found out where the ranks are."""
        if tensors and (first := tensors[0]).is_cuda:
            path = self.comm.explain(torch.empty(0, device=first.device))
            self._is_time_sliced = Barrier.GATES.value in path
            if self._is_time_sliced and os.environ.get("CLIQUE_REPLACE"):
                events.yield_in_waits(first.get_device())

    def _in_background(self, outputs: Sequence[Tensor], job: Callable[[], None]) -> Finished:
        def run() -> None:
            try:
                with self.comm._refusing():
                    job()
            except CliqueError as error:
                if not self._told and str(error) != CLOSED:
                    process_state.unreported.setdefault(self, copy.copy(error))
                raise

        self._has_backlog = True
        return InBackground(outputs, self.comm, self._backlog.submit(run), self._note_told)

    def _note_told(self) -> None:
        self._told = True
        process_state.unreported.pop(self, None)


def _within(
    seconds: float, function: Callable[..., None], comm: Communicator, *arguments: object
) -> None:
    with timing_out_after(comm, seconds):
        function(comm, *arguments)

"""Shows a call to whoever is watching: the profiler, Nsight, or a mode such as CommDebugMode."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._C._profiler import ActiveProfilerType
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from clique_client._core.threads import Worker
from clique_client._torch.member import Member
from clique_client._torch.work import Finished

# A tool that collects NVTX ranges names its library in this variable.
IS_TRACED = bool(os.environ.get("NVTX_INJECTION64_PATH") and torch.version.cuda)
is_profiled: Callable[[], bool] = torch.autograd._profiler_enabled
count_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
_ANNOTATIONS = 4  # the kind of CUPTI's external correlation ids that torch uses for them


def observe(
    member: Member,
    title: str,
    shown: Sequence[Any],
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    run: Callable[..., Finished],
    *arguments: object,
) -> Any:
    """`run(*arguments)` makes the call, which `shown` gives as a method's name and arguments."""
    with contextlib.ExitStack() as stack:
        if count_modes():
            modes, sink = stack.enter_context(_without_modes()), _Sink()
            with _with_modes([sink, *modes]):
                work = getattr(member.plain, shown[0])(*shown[1:])
            if not sink.is_reached:  # a mode has made the call in a way of its own
                return work
            if any(isinstance(tensor, FakeTensor) for tensor in (*outputs, *inputs)):
                return Finished(outputs)
        title = f"{member.settings.name}:{title}"
        if IS_TRACED:
            stack.enter_context(torch.cuda.nvtx.range(title))
        if is_profiled():
            stack.enter_context(_profiled(title, inputs or outputs, member.profiler_thread))
        return run(*arguments)


class _Sink(TorchDispatchMode):  # type: ignore[misc]
    """Modes see only operators. So a plain ProcessGroup makes the call's, and it ends here."""

    is_reached = False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function.namespace != "c10d":
            return function(*args, **kwargs or {})
        self.is_reached, work = True, FakeWork().boxed()
        return (args[0], work) if len(function._schema.returns) > 1 else work


@contextlib.contextmanager
def _without_modes() -> Iterator[list[Any]]:
    modes = [_pop_mode() for _ in range(count_modes())][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            _push_mode(mode)


@contextlib.contextmanager
def _with_modes(modes: Sequence[Any]) -> Iterator[None]:
    for mode in modes:
        _push_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            _pop_mode()


@contextlib.contextmanager
def _profiled(title: str, tensors: Sequence[Tensor], other_thread: Worker) -> Iterator[None]:
    """torch's backends mark their events as asynchronous. From Python, the one way to that is to
    end an event on another thread. The ranges of `emit_nvtx` must end on their own."""
    record = torch._C._autograd._record_function_with_args_enter(title, *tensors)
    end = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, end)
    try:
        yield
        if torch._C._autograd._profiler_type() == ActiveProfilerType.KINETO:
            resume = _take_annotation()
            other_thread.submit(lambda: (resume(), end.set_result(None))).result()
    finally:
        if not end.done():
            end.set_result(None)


def _take_annotation() -> Callable[[], object]:
    """CUPTI puts a thread's kernels under its newest open event, and that must be closed where it
    is open. This takes it from this thread, and the result gives it to the thread that calls it."""
    if not torch.cuda.is_initialized():
        return lambda: None
    cupti, number = ctypes.CDLL(torch._C.__file__), ctypes.c_uint64()
    with contextlib.suppress(AttributeError):  # a build without CUPTI
        if not cupti.cuptiActivityPopExternalCorrelationId(_ANNOTATIONS, ctypes.byref(number)):
            return functools.partial(
                cupti.cuptiActivityPushExternalCorrelationId, _ANNOTATIONS, number
            )
    return lambda: None

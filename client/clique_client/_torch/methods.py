"""The methods that torch's ProcessGroup and Backend have in common, by each release's names."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from clique_client._calls.refusals import Refusing
from clique_client._communicator import Communicator
from clique_client._core.errors import UnsupportedError
from clique_client._torch import collectives, observers
from clique_client._torch.collectives import Tensors, coalesced, read_op
from clique_client._torch.member import Member
from clique_client._torch.observers import IS_TRACED, count_modes, is_profiled
from clique_client._torch.untraced import untraced
from clique_client._torch.work import Awaited, Finished, Received
from clique_kernels._host import submissions
from clique_proto.layout import Collective

_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}
_may_be_graph_input = c10d._allow_inflight_collective_as_graph_input


def _collective(
    name: str, title: str, function: Callable[..., None], kind: Any, form: str, *fields: str
) -> Callable[..., Any]:
    """The method `name`, which the profiler shows as `title`.

    `form` has a letter for each operand, outputs first: T for one tensor, L for a list, and S for
    split sizes. After them come options of that kind or else `fields` and a timeout.
    """
    has_op, has_root, operands = "op" in fields, "root" in fields, len(form)
    one_output, one_input = form[0] == "T", form[1:2] == "T"

    def method(self: "Methods", *arguments: Any, **named: Any) -> Any:
        member = self._member
        runner, before = member.on_host, submissions()
        try:
            outputs = _tensors(arguments[0])
            inputs = _tensors(arguments[1]) if operands > 1 else ()
            first = outputs[0] if outputs else inputs[0] if inputs else _NO_TENSOR
            if first.is_cuda and (runner := member.on_gpu):
                runner.device = first.get_device()
            if runner is None:
                return getattr(member.others(first.is_cuda), name)(*arguments, **named)
            if (one_output and len(outputs) != 1) or (one_input and len(inputs) != 1):
                raise _not_one(outputs if one_output and len(outputs) != 1 else inputs)
            if named or type(options := arguments[-1]) is not kind:
                options = _options(kind, fields, arguments[operands:], named)
            parameters: tuple[object, ...] = (read_op(options.reduceOp),) if has_op else ()
            if has_root:
                parameters += (options.rootRank,)
            if operands > 2:
                parameters = (tuple(arguments[2]), tuple(arguments[3]))
            async_op = options.asyncOp
            call = (async_op, options.timeout, function, outputs, inputs, parameters)
            member.calls += 1
            if first.is_meta:
                work = Finished(outputs)
            elif IS_TRACED or is_profiled() or count_modes():
                shown = (name, *arguments[:operands], options)
                work = observers.observe(member, title, shown, outputs, inputs, runner.run, *call)
            else:
                work = runner.run(*call)
        except BaseException as error:
            if runner and submissions() == before:
                runner.refuse(error)
            raise
        return _started(member, work) if async_op else work

    return method


def _started(member: Member, work: Finished) -> Finished:
    if member.coalesced is not None:
        member.coalesced.append(work)
    if _may_be_graph_input() and isinstance(work, Finished):
        work.register()
    return work


_NO_TENSOR = torch.empty(0, device="cpu")
_GATHER, _SCATTER = c10d.AllgatherOptions, c10d.ReduceScatterOptions
# For each collective: its methods, which differ between releases, and the rest of `_collective`.
_COLLECTIVES: dict[str, tuple[Any, ...]] = {
    "allreduce allreduce_sparse":
        ("all_reduce", collectives.all_reduce, c10d.AllreduceOptions, "T", "op"),
    "allreduce_coalesced":
        ("all_reduce", collectives.all_reduce_coalesced, c10d.AllreduceCoalescedOptions, "L", "op"),
    "reduce":
        ("reduce", collectives.reduce, c10d.ReduceOptions, "T", "root", "op"),
    "broadcast":
        ("broadcast", collectives.broadcast, c10d.BroadcastOptions, "T", "root"),
    "allgather":
        ("all_gather", collectives.all_gather, _GATHER, "LT"),
    "allgather_coalesced":
        ("all_gather", collectives.all_gather_coalesced, _GATHER, "LL"),
    "all_gather_single _allgather_base":
        ("all_gather", collectives.all_gather_single, _GATHER, "TT"),
    "all_gather_single_coalesced allgather_into_tensor_coalesced":
        ("all_gather", coalesced(collectives.all_gather_single), _GATHER, "LL"),
    "gather":
        ("gather", collectives.gather, c10d.GatherOptions, "LT", "root"),
    "gather_single gather_into_tensor":
        ("gather", collectives.gather_single, c10d.GatherOptions, "TT", "root"),
    "scatter":
        ("scatter", collectives.scatter, c10d.ScatterOptions, "TL", "root"),
    "reduce_scatter":
        ("reduce_scatter", collectives.reduce_scatter, _SCATTER, "TL", "op"),
    "reduce_scatter_single _reduce_scatter_base":
        ("reduce_scatter", collectives.reduce_scatter_single, _SCATTER, "TT", "op"),
    "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced":
        ("reduce_scatter", coalesced(collectives.reduce_scatter_single), _SCATTER, "LL", "op"),
    "alltoall":
        ("all_to_all", collectives.all_to_all, c10d.AllToAllOptions, "LL"),
    "all_to_all_single alltoall_base":
        ("all_to_all", collectives.all_to_all_single, c10d.AllToAllOptions, "TTSS"),
}  # fmt: skip


def _with_collectives(cls: type["Methods"]) -> type["Methods"]:
    for names, row in _COLLECTIVES.items():
        for name in names.split():
            setattr(cls, name, _collective(name, *row))
    return cls


@untraced
@_with_collectives
class Methods:
    _member: Member

    def barrier(self, *arguments: Any, **named: Any) -> Any:
        member, options = self._member, _options(c10d.BarrierOptions, (), arguments, named)
        if (runner := member.barrier_runner(options.device)) is None:
            return member.others(member.on_host is not None).barrier(options)
        member.calls += 1
        shown = ("barrier", options)
        return observers.observe(member, "barrier", shown, (), (), member.barrier, runner, options)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that are late. A Backend is given options."""
        member, timeout = self._member, getattr(timeout, "timeout", timeout)
        if member.on_host is None:
            member.others(False).monitored_barrier(timeout, wait_all_ranks)
            return
        options = c10d.BarrierOptions()
        options.asyncOp = False
        if timeout is not None and timeout.days >= 0:
            options.timeout = max(timeout, datetime.timedelta(milliseconds=1))  # 0 would be none
        member.barrier(member.on_host, options)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._message("send", "send", Collective.SEND, _send, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return self._message("recv", "recv", Collective.RECV, _recv, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self._message("recv_anysource", "recvAnySource", None, _recv_any, tensors, tag)

    def _message(
        self,
        name: str,
        title: str,
        kind: Collective | None,
        post: Callable[..., Finished],
        given: Tensors,
        *address: int,
    ) -> Any:
        member, tensors = self._member, _tensors(given)
        first = tensors[0] if tensors else _NO_TENSOR
        if (runner := member.on_gpu if first.is_cuda else member.on_host) is None:
            return getattr(member.others(first.is_cuda), name)(given, *address)
        if len(tensors) != 1:
            _refuse_message(runner.comm, kind, tensors, *address)
        if first.is_meta:
            return Finished(tensors)
        call = (runner.comm, tensors, *address)
        if IS_TRACED or is_profiled() or count_modes():
            shown = (name, given, *address)
            return _started(
                member, observers.observe(member, title, shown, tensors, (), post, *call)
            )
        return _started(member, post(*call))

    def _start_coalescing(self, device: Any = None) -> None:
        """Calls start at once, as ever. They are noted, to be waited for together."""
        if self._is_for_others(device):
            self._member.plain._start_coalescing(device)
        else:
            self._member.coalesced = []

    def _end_coalescing(self, device: Any = None) -> Any:
        member = self._member
        if self._is_for_others(device):
            return member.plain._end_coalescing(device)
        works, member.coalesced = member.coalesced or [], None
        outputs = [tensor for work in works for tensor in work.tensors]
        runner = member.runners[-1 if outputs and outputs[0].is_cuda else 0]
        return Awaited(outputs, runner.comm, [work.wait for work in works])

    def _is_for_others(self, device: Any) -> bool:
        others = self._member.plain._device_types
        return bool(others and device) and torch.device(torch.device(device).type) in others

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._member.calls

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._member.set_timeout(timeout)

    def shutdown(self) -> None:
        self._member.close()
        self._member.plain.shutdown()

    def abort(self) -> None:
        self._member.abort("its process group was aborted")
        self._member.close()
        self._member.plain.abort()

    def name(self) -> str:
        return self._member.settings.name

    _get_backend_name = name

    def getBackendName(self) -> str:
        """For C++, where DDP's logger takes a backend named "gloo" for an object of that class."""
        return "clique" if (name := self.name()) == "gloo" else name


def _send(comm: Communicator, tensors: Tensors, peer: int, tag: int) -> Finished:
    return Awaited(tensors, comm, [comm.send(tensors[0], peer, tag, async_op=True).wait])


def _recv(comm: Communicator, tensors: Tensors, peer: int, tag: int) -> Finished:
    work = Received(tensors, comm, [comm.recv(tensors[0], peer, tag, async_op=True).wait])
    work.source = peer
    return work


def _recv_any(comm: Communicator, tensors: Tensors, tag: int) -> Finished:
    if tensors[0].is_cuda:
        raise UnsupportedError("only a CPU tensor can be received from any source: give src")
    return Received(tensors, comm, [comm._recv_from_any(tensors[0], tag).wait])


def _refuse_message(
    comm: Communicator, kind: Collective | None, tensors: Tensors, peer: int, tag: int = -1
) -> None:
    address = (peer, tag) if 0 <= peer < comm.size and tag >= 0 else None
    with Refusing(lambda error: comm._refuse_message(error, kind or Collective.RECV, address)):
        raise _not_one(tensors)


def _not_one(tensors: Tensors) -> Exception:
    """torch passes a list with an entry for each of a process's devices."""
    return UnsupportedError(f"a call takes one tensor from each rank, got {len(tensors)}")


def _tensors(given: Any) -> list[Tensor]:
    """Those of a tensor, a list, or a list of lists. The results of functional collectives are
    waited for, and taken out of their wrappers."""
    if type(given) is Tensor:
        return [given]
    if type(given) is list and len(given) == 1 and type(given[0]) is Tensor:
        return given[:]
    if isinstance(given, list | tuple):
        return [tensor for each in given for tensor in _tensors(each)]
    if not isinstance(given, Tensor):
        raise TypeError(f"expected a tensor or a list of tensors, got {type(given).__name__}")
    return [given.trigger_wait() if hasattr(given, "trigger_wait") else given]


def _options(
    kind: Any, fields: Sequence[str], given: Sequence[Any], named: Mapping[str, Any]
) -> Any:
    """From the arguments after a method's operands."""
    if len(values := [*given, *named.values()]) == 1 and isinstance(values[0], kind):
        return values[0]
    options, fields = kind(), (*fields, "timeout")
    if len(given) > len(fields) or not named.keys() <= set(fields[len(given) :]):
        raise TypeError(f"expected {kind.__name__}, or {', '.join(fields)}: got {values}")
    for field, value in {**dict(zip(fields, given, strict=False)), **named}.items():
        if value is not None:
            setattr(options, _FIELDS[field], value)
    return options

"""The ProcessGroup: torch's methods, by the names of each of its releases."""

import contextlib
import datetime
import itertools
import sys
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C._profiler import _RecordFunctionFast

from clique_client._calls import checks
from clique_client._calls.refusals import Refusing, collective
from clique_client._communicator import Communicator
from clique_client._core.errors import UnsupportedError
from clique_client._multinode.bootstrap import meet
from clique_client._torch import collectives
from clique_client._torch.collectives import Tensors
from clique_client._torch.runner import Runner
from clique_client._torch.untraced import untraced
from clique_client._torch.work import Awaited, Finished
from clique_kernels._host import count_submission
from clique_proto.layout import Collective

_KEPT_WORKS, _JOINS_DEPTH = 16, 8
_NOT_PROFILED = contextlib.nullcontext()


def create(settings: Any, options: object) -> "Group":
    """Each group is a clique of its own, since only its members are asked to make it.

    The group's timeout overrides that of torch's options, and its side stream has a high priority
    anyway. The other options tune other backends.
    """
    if not (options is None or isinstance(options, c10d.Backend.Options)):
        raise UnsupportedError(
            f"pg_options must be those of one of torch's backends: got {options!r}"
        )
    return Group(settings.store, settings.group_rank, settings.group_size, settings.timeout)


@untraced
class Group(dist.ProcessGroup):  # type: ignore[misc]
    # torch asks a group for its backend of each device, and this is its own.
    supports_coalescing = True
    supports_splitting = True  # only then is it told of `device_id`
    supports_time_estimate = False
    options = None

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)
        self.backend_name = "clique"  # or the one that it replaces
        self._comm = comm = meet(store, rank, size, checks.seconds(timeout.total_seconds()))
        self._store = store
        if not comm._spans_nodes:
            comm._open().session.holds_arrays = False
        self._runner = Runner(comm)
        self._coalesced: list[Finished] | None = None
        self._kept: deque[Finished] = deque(maxlen=_KEPT_WORKS)
        self._calls = self._splits = 0
        self._name = self._description = ""

    @collective
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        if not isinstance(opts, c10d.AllreduceOptions):  # the short form takes an op, or nothing
            op, opts = opts, c10d.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
        x = _only(tensors)
        work = self._run("all_reduce", opts, [x], (), collectives.all_reduce, x, opts.reduceOp)
        # DDP's `join` hands the work for one number to C++, and drops the Python object. Without
        # that, C++ would call the base class's `wait`, which never returns.
        if opts.asyncOp and x.numel() == 1 and _is_from_join():
            self._kept.append(work)
        return work

    @collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts, xs = opts or c10d.AllreduceCoalescedOptions(), list(tensors)
        return self._run(
            "all_reduce", opts, xs, (), collectives.all_reduce_coalesced, xs, opts.reduceOp
        )

    @collective
    def reduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts, x = _options(opts, c10d.ReduceOptions), _only(tensors)
        return self._run(
            "reduce", opts, [x], (), collectives.reduce, x, opts.reduceOp, opts.rootRank
        )

    @collective
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts, x = _options(opts, c10d.BroadcastOptions), _only(tensors)
        return self._run("broadcast", opts, [x], (), collectives.broadcast, x, opts.rootRank)

    @collective
    def allgather(self, lists: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Finished:
        opts, outs, x = opts or c10d.AllgatherOptions(), list(_only(lists)), _only(tensors)
        return self._run("all_gather", opts, outs, [x], collectives.all_gather, outs, x)

    @collective
    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Finished:
        opts = opts or c10d.AllgatherOptions()
        return self._run("all_gather", opts, [out], [x], collectives.all_gather_single, out, x)

    @collective
    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Finished:
        opts, pairs = opts or c10d.AllgatherOptions(), list(zip(outs, xs, strict=True))
        return self._run(
            "all_gather", opts, list(outs), xs, _for_each, collectives.all_gather_single, pairs
        )

    @collective
    def allgather_coalesced(
        self, lists: Sequence[Tensors], xs: Tensors, opts: Any = None
    ) -> Finished:
        opts, rows = opts or c10d.AllgatherOptions(), [list(row) for row in lists]
        outs = [out for row in rows for out in row]
        return self._run(
            "all_gather", opts, outs, xs, collectives.all_gather_coalesced, rows, list(xs)
        )

    @collective
    def reduce_scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Finished:
        opts, out, xs = _options(opts, c10d.ReduceScatterOptions), _only(outs), list(_only(lists))
        return self._run(
            "reduce_scatter", opts, [out], xs, collectives.reduce_scatter, out, xs, opts.reduceOp
        )

    @collective
    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Finished:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    @collective
    def reduce_scatter_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any = None
    ) -> Finished:
        opts = opts or c10d.ReduceScatterOptions()
        calls = [(out, x, opts.reduceOp) for out, x in zip(outs, xs, strict=True)]
        return self._run(
            "reduce_scatter",
            opts,
            list(outs),
            xs,
            _for_each,
            collectives.reduce_scatter_single,
            calls,
        )

    @collective
    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], rows: Sequence[int], opts: Any = None
    ) -> Finished:
        opts, splits = _options(opts, c10d.AllToAllOptions), (list(out_rows), list(rows))
        return self._run(
            "all_to_all", opts, [out], [x], collectives.all_to_all_single, out, x, *splits
        )

    @collective
    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Finished:
        opts, outs = _options(opts, c10d.AllToAllOptions), list(outs)
        return self._run("all_to_all", opts, outs, xs, collectives.all_to_all, outs, list(xs))

    @collective
    def gather(self, lists: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Finished:
        opts, x = _options(opts, c10d.GatherOptions), _only(tensors)
        outs = list(_only(lists)) if lists else []
        return self._run("gather", opts, outs, [x], collectives.gather, outs, x, opts.rootRank)

    @collective
    def scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Finished:
        opts, out = _options(opts, c10d.ScatterOptions), _only(outs)
        xs = list(_only(lists)) if lists else []
        return self._run("scatter", opts, [out], xs, collectives.scatter, out, xs, opts.rootRank)

    @collective
    def barrier(self, opts: Any = None) -> Finished:
        self._calls += 1
        with self._profiled("barrier", ()):
            return self._runner.barrier(_options(opts, c10d.BarrierOptions))

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every barrier names all the ranks that are late."""
        options = c10d.BarrierOptions()
        options.asyncOp = False
        if timeout is not None:
            options.timeout = max(timeout, datetime.timedelta(milliseconds=1))  # 0 would be none
        self.barrier(options)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Finished:
        x = self._payload(Collective.SEND, tensors, peer, tag)
        with self._profiled("send", [x]):
            work = self._comm.send(x, peer, tag, async_op=True)
        return self._note(Awaited([x], self._comm, [work.wait]))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Finished:
        x = self._payload(Collective.RECV, tensors, peer, tag)
        with self._profiled("recv", [x]):
            work = self._comm.recv(x, peer, tag, async_op=True)
        return self._note(Awaited([x], self._comm, [work.wait], peer))

    # Their names in torch 2.11.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: object) -> None:
        """Calls start at once, as ever. They are noted, to be waited for together."""
        self._coalesced = []

    def _end_coalescing(self, device: object) -> Finished:
        works, self._coalesced = self._coalesced or [], None
        outputs = [tensor for work in works for tensor in work.tensors]
        return Awaited(outputs, self._comm, [work.wait for work in works])

    def _refuse(self, error: BaseException) -> None:
        self._runner.refuse(error)

    def _payload(self, kind: Collective, tensors: Tensors, peer: int, tag: int) -> Tensor:
        address = (peer, tag) if 0 <= peer < self._comm.size and tag >= 0 else None
        with Refusing(lambda error: self._comm._refuse_message(error, kind, address)):
            return _plain(_only(tensors))

    def _run(
        self, name: str, options: Any, outputs: Tensors, inputs: Tensors, *call: Any
    ) -> Finished:
        self._calls += 1
        tensors = (*outputs, *inputs)
        if any(type(each) is not Tensor for each in tensors):
            outputs, inputs, call = _plain((outputs, inputs, call))
        if tensors and tensors[0].is_meta:
            count_submission()
            return self._note(Finished(outputs))
        with self._profiled(name, inputs or outputs):
            return self._note(self._runner.run(options, outputs, inputs, *call))

    def _profiled(self, name: str, tensors: Tensors) -> AbstractContextManager[object]:
        """It is also the call's NVTX range, under `emit_nvtx`."""
        if not torch.autograd._profiler_enabled():
            return _NOT_PROFILED
        return _RecordFunctionFast(f"{self.backend_name}:{name}", list(tensors))  # type: ignore[no-any-return]

    def _note(self, work: Finished) -> Finished:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def recv_anysource(self, tensors: Tensors, tag: int) -> NoReturn:
        raise UnsupportedError("the clique backend cannot receive from any source: give src")

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: datetime.timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "Group | None":
        """All ranks call it, each with the ranks of its own part."""
        self._splits += 1
        if self.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"split {self._splits} from {min(ranks)}", self._store)
        timeout = timeout or datetime.timedelta(seconds=self._comm.timeout)
        part = Group(store, list(ranks).index(self.rank()), len(ranks), timeout)
        part.backend_name, part._runner.device = self.backend_name, self._runner.device
        part._name, part._description = group_name or "", group_desc or ""
        return part

    def perform_nocolor_split(self, device: object) -> None:
        """torch calls it on the ranks outside a new group, which have nothing to do."""

    def _set_sequence_number_for_group(self) -> None:
        """It starts at 0."""

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._comm.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._runner.close()
        self._kept.clear()

    def abort(self) -> None:
        self._runner.abort("its process group was aborted")
        self._runner.close()

    def eager_connect_single_device(self, device: Any) -> None:
        self._runner.device = device

    def _get_backend(self, device: object) -> "Group":
        return self

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu"), torch.device("cuda")]

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return self.backend_name

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _only(items: Any) -> Any:
    """torch passes a list with an entry for each of a process's devices."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise UnsupportedError(f"a call takes one tensor from each rank, got {len(items)}")
    return items[0]


def _plain(value: Any) -> Any:
    """With the results of functional collectives waited for, and taken out of their wrappers."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.trigger_wait() if hasattr(value, "trigger_wait") else value


def _is_from_join() -> bool:
    """No other work may be kept: a CUDA graph's pool must know of every tensor that lives."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), _JOINS_DEPTH)
    return any(frame.f_code.co_name == "notify_join_context" for frame, _ in frames)


def _options(given: Any, kind: type) -> Any:
    if given is None:
        return kind()
    if not isinstance(given, kind):
        raise TypeError(f"expected {kind.__name__}, got {given!r}: call it from torch.distributed")
    return given


def _for_each(
    comm: Communicator, function: Callable[..., None], calls: Sequence[Sequence[object]]
) -> None:
    for arguments in calls:
        function(comm, *arguments)

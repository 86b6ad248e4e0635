"""The ProcessGroup: torch's methods, by the names of each of its releases."""

import datetime
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from clique_client._calls import checks
from clique_client._calls.refusals import Refusing, collective
from clique_client._communicator import Communicator
from clique_client._core.errors import UnsupportedError
from clique_client._multinode.bootstrap import meet
from clique_client._torch import collectives
from clique_client._torch.collectives import Tensors
from clique_client._torch.runner import Runner
from clique_client._torch.work import Awaited, Finished
from clique_proto.layout import Collective


def create(settings: Any, options: object) -> "Group":
    """Each group is a clique of its own, since only its members are asked to make it."""
    if options is not None:
        raise UnsupportedError(f"the clique backend takes no pg_options, got {options!r}")
    seconds = checks.seconds(settings.timeout.total_seconds())
    comm = meet(settings.store, settings.group_rank, settings.group_size, seconds)
    return Group(comm, settings.store)


class Group(dist.ProcessGroup):  # type: ignore[misc]
    # torch asks a group for its backend of each device, and this is its own.
    supports_coalescing = True
    supports_splitting = True  # only then is it told of `device_id`
    supports_time_estimate = False

    def __init__(self, comm: Communicator, store: Any) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm = comm
        self._store = store
        if not comm._spans_nodes:
            comm._open().session.holds_arrays = False
        self._runner = Runner(comm)
        self._coalesced: list[Finished] | None = None
        self._name = self._description = ""

    @collective
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        if not isinstance(opts, c10d.AllreduceOptions):  # the short form takes an op, or nothing
            op, opts = opts, c10d.AllreduceOptions()
            opts.reduceOp = dist.ReduceOp.SUM if op is None else op
        x = _only(tensors)
        return self._run(opts, [x], (), collectives.all_reduce, x, opts.reduceOp)

    @collective
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts, xs = opts or c10d.AllreduceCoalescedOptions(), list(tensors)
        return self._run(opts, xs, (), collectives.all_reduce_coalesced, xs, opts.reduceOp)

    @collective
    def reduce(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts, x = _options(opts, c10d.ReduceOptions), _only(tensors)
        return self._run(opts, [x], (), collectives.reduce, x, opts.reduceOp, opts.rootRank)

    @collective
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Finished:
        opts, x = _options(opts, c10d.BroadcastOptions), _only(tensors)
        return self._run(opts, [x], (), collectives.broadcast, x, opts.rootRank)

    @collective
    def allgather(self, lists: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Finished:
        opts, outs, x = opts or c10d.AllgatherOptions(), list(_only(lists)), _only(tensors)
        return self._run(opts, outs, [x], collectives.all_gather, outs, x)

    @collective
    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Finished:
        opts = opts or c10d.AllgatherOptions()
        return self._run(opts, [out], [x], collectives.all_gather_single, out, x)

    @collective
    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Finished:
        opts, pairs = opts or c10d.AllgatherOptions(), list(zip(outs, xs, strict=True))
        return self._run(opts, list(outs), xs, _for_each, collectives.all_gather_single, pairs)

    @collective
    def allgather_coalesced(
        self, lists: Sequence[Tensors], xs: Tensors, opts: Any = None
    ) -> Finished:
        opts, rows = opts or c10d.AllgatherOptions(), [list(row) for row in lists]
        outs = [out for row in rows for out in row]
        return self._run(opts, outs, xs, collectives.all_gather_coalesced, rows, list(xs))

    @collective
    def reduce_scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Finished:
        opts, out, xs = _options(opts, c10d.ReduceScatterOptions), _only(outs), list(_only(lists))
        return self._run(opts, [out], xs, collectives.reduce_scatter, out, xs, opts.reduceOp)

    @collective
    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Finished:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    @collective
    def reduce_scatter_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any = None
    ) -> Finished:
        opts = opts or c10d.ReduceScatterOptions()
        calls = [(out, x, opts.reduceOp) for out, x in zip(outs, xs, strict=True)]
        return self._run(opts, list(outs), xs, _for_each, collectives.reduce_scatter_single, calls)

    @collective
    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], rows: Sequence[int], opts: Any = None
    ) -> Finished:
        opts, splits = _options(opts, c10d.AllToAllOptions), (list(out_rows), list(rows))
        return self._run(opts, [out], [x], collectives.all_to_all_single, out, x, *splits)

    @collective
    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Finished:
        opts, outs = _options(opts, c10d.AllToAllOptions), list(outs)
        return self._run(opts, outs, xs, collectives.all_to_all, outs, list(xs))

    @collective
    def gather(self, lists: Sequence[Tensors], tensors: Tensors, opts: Any = None) -> Finished:
        opts, x = _options(opts, c10d.GatherOptions), _only(tensors)
        outs = list(_only(lists)) if lists else []
        return self._run(opts, outs, [x], collectives.gather, outs, x, opts.rootRank)

    @collective
    def scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any = None) -> Finished:
        opts, out = _options(opts, c10d.ScatterOptions), _only(outs)
        xs = list(_only(lists)) if lists else []
        return self._run(opts, [out], xs, collectives.scatter, out, xs, opts.rootRank)

    @collective
    def barrier(self, opts: Any = None) -> Finished:
        return self._runner.barrier(_options(opts, c10d.BarrierOptions))

    def send(self, tensors: Tensors, peer: int, tag: int) -> Finished:
        x = self._payload(Collective.SEND, tensors, peer, tag)
        work = self._comm.send(x, peer, tag, async_op=True)
        return self._note(Awaited([x], self._comm, [work.wait]))

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Finished:
        x = self._payload(Collective.RECV, tensors, peer, tag)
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
            return _only(tensors)

    def _run(self, *call: Any) -> Finished:
        return self._note(self._runner.run(*call))

    def _note(self, work: Finished) -> Finished:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def recv_anysource(self, tensors: Tensors, tag: int) -> NoReturn:
        raise UnsupportedError("the clique backend cannot receive from any source: give src")

    def split_group(self, *arguments: object, **options: object) -> NoReturn:
        raise UnsupportedError("the clique backend has no split_group: use new_group")

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._comm.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._runner.close()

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
        return "clique"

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

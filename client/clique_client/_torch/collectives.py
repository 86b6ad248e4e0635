"""torch.distributed's collectives as blocking calls of a Communicator, on the current stream.

Each takes the communicator, the tensors that it writes, those that it only reads, and then its op
and its root, if it has them. Where one makes several calls, each is made inside `comm._refusing()`,
so that it takes its number also if it is refused after others. Copies are made in inference mode,
which alone may write both inference tensors and leaves that require a gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from clique_client._arrays.torch import require_memory
from clique_client._communicator import Communicator
from clique_client._core.errors import UnsupportedError

Tensors = Sequence[Tensor]
Op = Any  # Clique's name for it, or the factor of a PREMUL_SUM

_OPS = {
    ReduceOp.SUM.value: "sum",
    ReduceOp.AVG.value: "avg",
    ReduceOp.PRODUCT.value: "prod",
    ReduceOp.MIN.value: "min",
    ReduceOp.MAX.value: "max",
    ReduceOp.BAND.value: "and",
    ReduceOp.BOR.value: "or",
    ReduceOp.BXOR.value: "xor",
}
# A list moves in place, by a call for each rank. With more ranks than this, or across nodes, those
# calls cost more than one call on a flat copy.
_MOST_ROUNDS = 8


def read_op(op: ReduceOp) -> Op:
    if name := _OPS.get(hash(op)):  # which is its number, and the quickest way to it
        return name
    if op.op != ReduceOp.PREMUL_SUM:
        raise UnsupportedError(f"{op.op} is not supported")
    return op.__getstate__()[1]  # torch 2.11 has no other way to it


def all_reduce(comm: Communicator, tensors: Tensors, _: Tensors, op: Op) -> None:
    x = tensors[0]
    if x.is_sparse:
        _add_sparse(comm, x, op)
    elif type(op) is str:
        comm.all_reduce(x, op)
    else:
        comm.all_reduce(*_operand(x, op), out=x)


def all_reduce_coalesced(comm: Communicator, tensors: Tensors, _: Tensors, op: Op) -> None:
    if len(tensors) == 1 or len({(x.dtype, x.device) for x in tensors}) != 1:
        for x in tensors:
            with comm._refusing():
                all_reduce(comm, [x], (), op)
        return
    _counts(tensors, tensors[0], len(tensors))
    all_reduce(comm, [joined := _join(tensors)], (), op)
    _deal(joined, tensors)


def reduce(comm: Communicator, tensors: Tensors, _: Tensors, op: Op, root: int) -> None:
    source, name = _operand(x := tensors[0], op)
    comm.reduce(source, name, root=root, out=None if source is x else x)


def broadcast(comm: Communicator, tensors: Tensors, _: Tensors, root: int) -> None:
    comm.broadcast(tensors[0], root)


def all_gather_single(comm: Communicator, outs: Tensors, xs: Tensors) -> None:
    out, x = outs[0], xs[0]
    _require_multiple(out, "output", x, "input", comm.size)
    comm.all_gather(_vector(x), out=(target := _target(out)))
    _store(target, out)


def all_gather(comm: Communicator, outs: Tensors, xs: Tensors) -> None:
    counts = _counts(outs, x := xs[0], comm.size)
    _require_own(counts[comm.rank], x.numel())
    if _moves_in_rounds(comm):
        _pass_round(comm, outs, [_vector(x)] * comm.size)
    else:
        _require_memory(outs)
        _deal(comm.all_gather(_vector(x), counts=counts), outs)


def all_gather_coalesced(comm: Communicator, outs: Tensors, xs: Tensors) -> None:
    """`outs` has all that rank 0 gives, then all that rank 1 gives, and so on."""
    if len(outs) != comm.size * len(xs):
        raise ValueError(f"each of {comm.size} output lists must have {len(xs)} tensors")
    for index, x in enumerate(xs):
        with comm._refusing():
            all_gather(comm, outs[index :: len(xs)], [x])


def gather_single(comm: Communicator, outs: Tensors, xs: Tensors, root: int) -> None:
    out, x = outs[0], xs[0]
    if comm.rank != root:
        comm.gather(_vector(x), root)
        return
    _require_multiple(out, "output", x, "input", comm.size)
    comm.gather(_vector(x), root, out=(target := _target(out)))
    _store(target, out)


def gather(comm: Communicator, outs: Tensors, xs: Tensors, root: int) -> None:
    x = xs[0]
    if comm.rank == root:
        _require_equal(outs, x, comm.size)
        _require_memory(outs)
    if (joined := comm.gather(_vector(x), root)) is not None:
        _deal(joined, outs)


def scatter(comm: Communicator, outs: Tensors, xs: Tensors, root: int) -> None:
    out, source = outs[0], None
    if comm.rank == root:
        _require_equal(xs, out, comm.size)
        source = _join(xs)
    comm.scatter(source, root, out=(target := _target(out)))
    _store(target, out)


def reduce_scatter_single(comm: Communicator, outs: Tensors, xs: Tensors, op: Op) -> None:
    out, x = outs[0], xs[0]
    _require_multiple(x, "input", out, "output", comm.size)
    comm.reduce_scatter(*_operand(_vector(x), op), out=(target := _target(out)))
    _store(target, out)


def reduce_scatter(comm: Communicator, outs: Tensors, xs: Tensors, op: Op) -> None:
    counts = _counts(xs, out := outs[0], comm.size)
    comm.reduce_scatter(*_operand(_join(xs), op), out=(target := _target(out)), counts=counts)
    _store(target, out)


def all_to_all_single(
    comm: Communicator, outs: Tensors, xs: Tensors, out_rows: Sequence[int], rows: Sequence[int]
) -> None:
    out, x, size = outs[0], xs[0], comm.size
    sent, received = _split(x, rows, size), _split(out, out_rows, size)
    target = _target(out)
    comm.all_to_all(_vector(x), out=target, send_counts=sent, recv_counts=received)
    _store(target, out)


def all_to_all(comm: Communicator, outs: Tensors, xs: Tensors) -> None:
    like = next(iter(xs), None)
    sent, received = _counts(xs, like, comm.size), _counts(outs, like, comm.size)
    _require_own(received[comm.rank], sent[comm.rank])
    if _moves_in_rounds(comm):
        _pass_round(comm, outs, list(map(_vector, xs)))
    else:
        _require_memory(outs)
        _deal(comm.all_to_all(_join(xs), send_counts=sent, recv_counts=received), outs)


def coalesced(single: Callable[..., None]) -> Callable[..., None]:
    """The collective that makes `single` for each output and its input."""

    def each(comm: Communicator, outs: Tensors, xs: Tensors, *parameters: object) -> None:
        if len(outs) != len(xs):
            raise ValueError(f"there are {len(xs)} inputs, but {len(outs)} outputs")
        for out, x in zip(outs, xs, strict=True):
            with comm._refusing():
                single(comm, [out], [x], *parameters)

    return each


def _moves_in_rounds(comm: Communicator) -> bool:
    return 1 < comm.size <= _MOST_ROUNDS and not comm._spans_nodes


def _pass_round(comm: Communicator, outs: Tensors, vectors: list[Tensor]) -> None:
    """In round k each rank gives a piece to the kth after it, so that every link is busy."""
    rank, size = comm.rank, comm.size
    targets = list(map(_target, outs))
    sources, written = list(map(_span, vectors)), list(map(_span, targets))
    if is_in_place := sources[rank] == written[rank]:
        del written[rank]
    with torch._C._InferenceMode(True):
        for peer, (first, last) in enumerate(sources):
            for start, end in written:
                if start < last and first < end:  # an output would overwrite it
                    vectors[peer] = vectors[peer].clone()
                    break
        if not is_in_place:
            targets[rank].copy_(vectors[rank])
    for step in range(1, size):
        taker, giver = (rank + step) % size, rank - step
        sent, received = [0] * size, [0] * size
        sent[taker], received[giver] = vectors[taker].numel(), targets[giver].numel()
        comm.all_to_all(vectors[taker], out=targets[giver], send_counts=sent, recv_counts=received)
    for target, out in zip(targets, outs, strict=True):
        if target is not out:
            _store(target, out)


def _span(vector: Tensor) -> tuple[int, int]:
    """Where it lies. It also does `require_memory`'s work, which it has half done anyway."""
    start, storage = vector.data_ptr(), vector.untyped_storage()
    end, base = start + vector.nbytes, storage.data_ptr()
    if not base or end > base + storage.nbytes():
        require_memory(vector)
    return start, end


def _add_sparse(comm: Communicator, x: Tensor, op: Op) -> None:
    """Every rank gathers all the entries, and adds them in rank order."""
    if type(op) is not str or op != "sum":
        raise UnsupportedError(f"sparse tensors can only be added: got the op {op!r}")
    own = x.detach().coalesce()
    shapes = torch.tensor([[own._nnz(), own.sparse_dim(), own.dim(), hash(own.shape)]])
    counts, *others = comm.all_gather(shapes.to(x.device)).T.tolist()
    if any(len(set(each)) > 1 for each in others):
        raise ValueError(f"the ranks' sparse tensors differ in shape: this one has {[*x.shape]}")
    indices = comm.all_gather(own.indices().T.contiguous(), counts=counts).split(counts)
    values = comm.all_gather(own.values(), counts=counts).split(counts)
    terms = (
        torch.sparse_coo_tensor(at.T, each, own.shape, is_coalesced=True, check_invariants=False)
        for at, each in zip(indices, values, strict=True)
    )
    with torch.no_grad():
        x.copy_(functools.reduce(torch.add, terms).coalesce())


def _operand(x: Tensor, op: Op) -> tuple[Tensor, str]:
    """What to reduce, and Clique's name for the op."""
    if type(op) is str:
        return x, op
    if not x.is_floating_point():
        raise TypeError(f"PREMUL_SUM needs a floating-point tensor, got {x.dtype}")
    require_memory(x)
    with torch.inference_mode():
        return x * (op.reshape(()) if isinstance(op, Tensor) else op), "sum"


def _vector(x: Tensor) -> Tensor:
    """torch lets ranks differ in shape, and a Communicator does not."""
    if x.is_contiguous():
        return x if x.ndim == 1 else x.flatten()
    require_memory(x)
    return x.contiguous().flatten()


def _target(out: Tensor) -> Tensor:
    """One axis for a call to write, which is then given to `_store`."""
    if out.is_contiguous():
        return out if out.ndim == 1 else out.flatten()
    require_memory(out)
    return out.new_empty(out.numel())


def _store(target: Tensor, out: Tensor) -> None:
    if target is not out and not out.is_contiguous():
        _deal(target, [out])


def _join(xs: Tensors) -> Tensor:
    _require_memory(xs)
    with torch.inference_mode():
        return torch.cat([_vector(x) for x in xs])


def _deal(joined: Tensor, outs: Tensors) -> None:
    with torch.inference_mode():
        for out, piece in zip(outs, joined.split([out.numel() for out in outs]), strict=True):
            out.copy_(piece.view(out.shape))


def _counts(tensors: Tensors, like: Tensor, size: int) -> list[int]:
    if len(tensors) != size:
        raise ValueError(
            f"the list must have a tensor for each of {size} ranks: got {len(tensors)}"
        )
    dtype, device = like.dtype, like.device
    for x in tensors:
        if x.dtype is not dtype:
            raise TypeError(f"the tensors differ in type: {x.dtype} and {dtype}")
        if x.device != device:
            raise ValueError(f"the tensors differ in device: {x.device} and {device}")
    return [x.numel() for x in tensors]


def _require_memory(tensors: Tensors) -> None:
    for x in tensors:
        require_memory(x)


def _require_own(taken: int, given: int) -> None:
    if taken != given:
        raise ValueError(f"this rank gives itself {given} elements, but takes {taken}")


def _require_equal(tensors: Tensors, like: Tensor, size: int) -> None:
    if set(counts := _counts(tensors, like, size)) != {like.numel()}:
        raise ValueError(f"each tensor of the list must have {like.numel()} elements: got {counts}")


def _require_multiple(whole: Tensor, name: str, piece: Tensor, piece_name: str, size: int) -> None:
    if whole.numel() != size * piece.numel():
        raise ValueError(
            f"the {name} must have {size} times the {piece_name}'s {piece.numel()} elements: "
            f"got {whole.numel()}"
        )


def _split(x: Tensor, rows: Sequence[int], size: int) -> list[int] | None:
    """The elements for each rank, from torch's split sizes, which are empty for an even split."""
    length = x.shape[0]
    if not rows:
        if length % size:
            raise ValueError(f"{length} rows do not divide among {size} ranks: give split sizes")
        return None
    if sum(rows) != length:
        raise ValueError(f"the split sizes add up to {sum(rows)}, but the tensor has {length} rows")
    row = x.numel() // (length or 1)
    return [count * row for count in rows]

"""torch.distributed's collectives as blocking calls of a Communicator, on the current stream.

Checks are made inside `comm._refusing()`, so that a refused call takes its number also after others
of the same job. Copies are made in inference mode, which alone may write both inference tensors and
leaves that require a gradient.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from clique_client._arrays.torch import require_memory
from clique_client._communicator import Communicator
from clique_client._core.errors import UnsupportedError

Tensors = Sequence[Tensor]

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


def all_reduce(comm: Communicator, tensor: Tensor, op: Any) -> None:
    if tensor.is_sparse:
        return _add_sparse(comm, tensor, op)
    source, name = _operand(comm, tensor, op)
    comm.all_reduce(source, name, out=None if source is tensor else tensor)


def all_reduce_coalesced(comm: Communicator, tensors: Tensors, op: Any) -> None:
    if len(tensors) == 1 or len({(tensor.dtype, tensor.device) for tensor in tensors}) != 1:
        for tensor in tensors:
            all_reduce(comm, tensor, op)
        return
    with comm._refusing():
        _counts(tensors, tensors[0], len(tensors))
        joined = _join(tensors, tensors[0])
    all_reduce(comm, joined, op)
    _deal(joined, tensors)


def reduce(comm: Communicator, tensor: Tensor, op: Any, root: int) -> None:
    source, name = _operand(comm, tensor, op)
    comm.reduce(source, name, root=root, out=None if source is tensor else tensor)


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> None:
    comm.broadcast(tensor, root)


def all_gather_single(comm: Communicator, out: Tensor, tensor: Tensor) -> None:
    with comm._refusing():
        _require_multiple(out, "output", tensor, "input", comm.size)
        source = _vector(tensor)
    with _flat(out) as target:
        comm.all_gather(source, out=target)


def all_gather(comm: Communicator, outs: Tensors, tensor: Tensor) -> None:
    with comm._refusing():
        counts, source = _counts(outs, tensor, comm.size), _vector(tensor)
    _deal(comm.all_gather(source, counts=counts), outs)


def all_gather_coalesced(comm: Communicator, outs: Sequence[Tensors], tensors: Tensors) -> None:
    """`outs[r][i]` takes rank r's `tensors[i]`."""
    with comm._refusing():
        if any(len(row) != len(tensors) for row in outs):
            raise ValueError(f"each output list must have {len(tensors)} tensors, as the input has")
    for index, tensor in enumerate(tensors):
        all_gather(comm, [row[index] for row in outs], tensor)


def reduce_scatter_single(comm: Communicator, out: Tensor, tensor: Tensor, op: Any) -> None:
    with comm._refusing():
        _require_multiple(tensor, "input", out, "output", comm.size)
        source = _vector(tensor)
    with _flat(out) as target:
        comm.reduce_scatter(*_operand(comm, source, op), out=target)


def reduce_scatter(comm: Communicator, out: Tensor, tensors: Tensors, op: Any) -> None:
    with comm._refusing():
        counts, source = _counts(tensors, out, comm.size), _join(tensors, out)
    with _flat(out) as target:
        comm.reduce_scatter(*_operand(comm, source, op), out=target, counts=counts)


def all_to_all_single(
    comm: Communicator, out: Tensor, tensor: Tensor, out_rows: list[int], rows: list[int]
) -> None:
    with comm._refusing():
        sent, received = _split(tensor, rows, comm.size), _split(out, out_rows, comm.size)
        source = _vector(tensor)
    with _flat(out) as target:
        comm.all_to_all(source, out=target, send_counts=sent, recv_counts=received)


def all_to_all(comm: Communicator, outs: Tensors, tensors: Tensors) -> None:
    with comm._refusing():
        like = next(iter(tensors), None)
        sent, received = _counts(tensors, like, comm.size), _counts(outs, like, comm.size)
        source = _join(tensors, like)
    _deal(comm.all_to_all(source, send_counts=sent, recv_counts=received), outs)


def gather(comm: Communicator, outs: Tensors, tensor: Tensor, root: int) -> None:
    with comm._refusing():
        if comm.rank == root:
            _require_equal(outs, tensor, comm.size)
        source = _vector(tensor)
    if (joined := comm.gather(source, root)) is not None:
        _deal(joined, outs)


def scatter(comm: Communicator, out: Tensor, tensors: Tensors, root: int) -> None:
    source = None
    if comm.rank == root:
        with comm._refusing():
            _require_equal(tensors, out, comm.size)
            source = _join(tensors, out)
    with _flat(out) as target:
        comm.scatter(source, root, out=target)


def _add_sparse(comm: Communicator, tensor: Tensor, op: Any) -> None:
    """Every rank gathers all the entries, and adds them in rank order."""
    with comm._refusing():
        if op.op != ReduceOp.SUM:
            raise UnsupportedError(f"sparse tensors can only be added: got {op.op}")
        own = tensor.detach().coalesce()
    shapes = comm.all_gather(torch.tensor([[own._nnz(), own.sparse_dim(), *own.shape]]))
    if not shapes[:, 1:].eq(shapes[0, 1:]).all():
        raise ValueError(f"the ranks' sparse tensors differ in shape: {shapes[:, 2:].tolist()}")
    counts = shapes[:, 0].tolist()
    indices = comm.all_gather(own.indices().T.contiguous(), counts=counts).split(counts)
    values = comm.all_gather(own.values(), counts=counts).split(counts)
    terms = (
        torch.sparse_coo_tensor(at.T, each, own.shape, is_coalesced=True, check_invariants=False)
        for at, each in zip(indices, values, strict=True)
    )
    with torch.no_grad():
        tensor.copy_(functools.reduce(torch.add, terms).coalesce())


def _operand(comm: Communicator, tensor: Tensor, op: Any) -> tuple[Tensor, str]:
    """What to reduce, and Clique's name for the op."""
    if name := _OPS.get(op.op.value):
        return tensor, name
    with comm._refusing(), torch.inference_mode():
        if op.op != ReduceOp.PREMUL_SUM:
            raise UnsupportedError(f"{op.op} is not supported")
        if not tensor.is_floating_point():
            raise TypeError(f"PREMUL_SUM needs a floating-point tensor, got {tensor.dtype}")
        require_memory(tensor)
        _, factor = op.__getstate__()  # torch 2.11 has no other way to it
        return tensor * (factor.reshape(()) if isinstance(factor, Tensor) else factor), "sum"


def _vector(tensor: Tensor) -> Tensor:
    if not tensor.is_contiguous():
        require_memory(tensor)
    return tensor.reshape(-1)


@contextlib.contextmanager
def _flat(out: Tensor) -> Iterator[Tensor]:
    """One axis whose elements are `out`'s after the block."""
    if out.is_contiguous():
        yield out.view(-1)
    else:
        require_memory(out)
        yield (flat := out.new_empty(out.numel()))
        _deal(flat, [out])


def _join(tensors: Tensors, like: Tensor) -> Tensor:
    with torch.inference_mode():
        joined = like.new_empty(sum(tensor.numel() for tensor in tensors))
        return torch.cat([_vector(tensor) for tensor in tensors], out=joined)


def _deal(joined: Tensor, outs: Tensors) -> None:
    with torch.inference_mode():
        for out, piece in zip(outs, joined.split([out.numel() for out in outs]), strict=True):
            out.copy_(piece.view(out.shape))


def _counts(tensors: Tensors, like: Tensor, size: int) -> list[int]:
    if len(tensors) != size:
        raise ValueError(
            f"the list must have a tensor for each of {size} ranks: got {len(tensors)}"
        )
    for tensor in tensors:
        require_memory(tensor)
        if tensor.dtype != like.dtype:
            raise TypeError(f"the tensors differ in type: {tensor.dtype} and {like.dtype}")
        if tensor.device != like.device:
            raise ValueError(f"the tensors differ in device: {tensor.device} and {like.device}")
    return [tensor.numel() for tensor in tensors]


def _require_equal(tensors: Tensors, like: Tensor, size: int) -> None:
    if set(counts := _counts(tensors, like, size)) != {like.numel()}:
        raise ValueError(f"each tensor of the list must have {like.numel()} elements: got {counts}")


def _require_multiple(whole: Tensor, name: str, piece: Tensor, piece_name: str, size: int) -> None:
    if whole.numel() != size * piece.numel():
        raise ValueError(
            f"the {name} must have {size} times the {piece_name}'s {piece.numel()} elements: "
            f"got {whole.numel()}"
        )


def _split(tensor: Tensor, rows: list[int], size: int) -> list[int]:
    """The elements for each rank, from torch's split sizes, which are empty for an even split."""
    length = len(tensor)
    if not rows and length % size:
        raise ValueError(f"{length} rows do not divide among {size} ranks: give split sizes")
    if rows and sum(rows) != length:
        raise ValueError(f"the split sizes add up to {sum(rows)}, but the tensor has {length} rows")
    return [count * tensor.shape[1:].numel() for count in rows or [length // size] * size]

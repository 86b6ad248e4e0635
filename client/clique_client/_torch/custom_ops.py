"""`torch.ops.clique`: collectives as operators that a compiler can trace.

A compiler drops an operator whose result is unused, and moves those that do not depend on each
other. Either would pair a rank's call with the wrong one of a peer. So every operator claims to
write `order`, a tensor that outlives the graph, which makes them one chain. torch's own effect
tokens do not take operators that write their arguments.
"""

import itertools
import weakref
from typing import Any

import torch

from clique_client._communicator import Communicator
from clique_client._core.errors import CLOSED, CliqueError
from clique_kernels._host import set_frees_are_ordered

_LAST = "str comm, Tensor(c!) order"
_NORM = f"Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps, float weight_offset, {_LAST}"

# `torch.library.custom_op` would take several times as long as the call itself.
_library = torch.library.Library("clique", "DEF")
_communicators: weakref.WeakValueDictionary[str, Communicator] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class TorchOps(torch.nn.Module):  # type: ignore[misc]
    """Move it to the tensors' device, by itself or as part of the model."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__()
        self.comm = comm
        self.name = str(next(_numbers))  # the same in every run, for torch's compilation cache
        _communicators[self.name] = comm
        self.register_buffer("order", torch.zeros(1, dtype=torch.int32), persistent=False)

    def all_reduce(self, x: Any, op: str = "sum") -> Any:
        """`Communicator.all_reduce`, in place."""
        _refuse_gradients(x)
        torch.ops.clique.all_reduce(x, op, self.name, self.order)
        return x

    def all_reduce_norm(
        self,
        x: Any,
        residual: Any,
        weight: Any,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        fp8: bool = False,
    ) -> Any:
        """`Communicator.all_reduce_norm`, in place."""
        _refuse_gradients(x, residual, weight)
        arguments = (x, residual, weight, eps, weight_offset, self.name, self.order)
        if fp8:
            return torch.ops.clique.all_reduce_norm_fp8(*arguments)
        torch.ops.clique.all_reduce_norm(*arguments)
        return x


def _refuse_gradients(*tensors: Any) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            "Clique's operators have no gradients: call them under torch.no_grad() or "
            "torch.inference_mode()"
        )


def _call(name: str, method: str, *arguments: Any, **options: Any) -> Any:
    """Like any operator, it holds no tensor. That lets a graph use its memory again, and the
    compiler's own graphs refuse anything else."""
    if (comm := _communicators.get(name)) is None:
        raise CliqueError(CLOSED)
    try:
        set_frees_are_ordered(not comm._spans_nodes)  # whose calls also use arrays of their own
        return getattr(comm, method)(*arguments, **options)
    finally:
        set_frees_are_ordered(False)


def _all_reduce(x: Any, op: str, comm: str, order: Any) -> None:
    _call(comm, "all_reduce", x, op)


def _all_reduce_norm(
    x: Any, residual: Any, weight: Any, eps: float, offset: float, comm: str, order: Any
) -> None:
    _call(comm, "all_reduce_norm", x, residual, weight, eps, weight_offset=offset)


def _all_reduce_norm_fp8(
    x: Any, residual: Any, weight: Any, eps: float, offset: float, comm: str, order: Any
) -> Any:
    return _call(comm, "all_reduce_norm", x, residual, weight, eps, weight_offset=offset, fp8=True)


def _no_result(*_: object) -> None:
    pass


def _values_and_scales(x: Any, *_: object) -> tuple[Any, Any]:
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    return values, x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)


for _schema, _real, _fake in [
    (f"all_reduce(Tensor(a!) x, str op, {_LAST}) -> ()", _all_reduce, _no_result),
    (f"all_reduce_norm({_NORM}) -> ()", _all_reduce_norm, _no_result),
    (f"all_reduce_norm_fp8({_NORM}) -> (Tensor, Tensor)", _all_reduce_norm_fp8, _values_and_scales),
]:
    _name = _library.define(_schema, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"clique::{_name}", _fake, lib=_library)

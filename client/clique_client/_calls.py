"""Checks a call's arguments, and describes it in terms that both engines understand."""

import sys
from dataclasses import dataclass
from typing import Any

from clique_client import _arrays, _numbers
from clique_client._arrays import View
from clique_client._runtime import cuda_driver
from clique_proto.layout import Collective, DType, Op


@dataclass(slots=True)
class Call:
    collective: Collective
    device: int | None = None  # the CUDA device's number, or None for the host
    dtype: DType = DType.NONE
    op: Op = Op.NONE
    count: int = 0
    source: View | None = None
    target: View | None = None
    result: Any = None
    root: int = 0
    digest: int = 0

    def current_stream(self) -> int:
        assert self.device is not None
        if view := self.source or self.target:
            return view.current_stream(self.device)
        return _default_stream(self.device)


def all_reduce(x: object, op: object, out: object) -> Call:
    source = _arrays.view(x)
    dtype, code = _numbers.reduction(source.dtype, op)
    target = _writable(source, "x") if out is None else _output(out, source, source.shape)
    result = x if out is None else out
    return Call(
        Collective.ALL_REDUCE, source.device, dtype, code, source.count, source, target, result
    )


def barrier(device: object) -> Call:
    return Call(Collective.BARRIER, device_number(device))


def device_number(device: Any) -> int | None:
    """The CUDA device that a string, a number or a library's device object names; None is host."""
    if device is None:
        return None
    number = getattr(device, "id", device)  # cupy.cuda.Device
    if not isinstance(number, int) or isinstance(number, bool):
        kind, colon, index = str(device).partition(":")
        if kind == "cpu":
            return None
        if kind != "cuda" or (colon and not index.isdecimal()):
            raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
        number = int(index) if colon else cuda_driver().current_device()
    if not 0 <= number < (count := cuda_driver().device_count()):
        raise ValueError(f"there is no CUDA device {number}: this process sees {count}")
    return number


def _default_stream(device: int) -> int:
    """With no array to ask: the stream that torch, or else CuPy, has been told to use."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and (stream := _arrays.torch.current_stream(device)):
        return stream
    return _arrays.cupy.current_stream(device) if "cupy" in sys.modules else 0


def _writable(view: View, name: str) -> View:
    if not view.writable:
        raise ValueError(f"{name} is read-only, so it cannot take the result")
    if view.overlaps_itself():
        raise ValueError(f"{name} overlaps itself, so it cannot take the result")
    return view


def _output(out: object, source: View, shape: tuple[int, ...]) -> View:
    target = _writable(_arrays.view(out), "out")
    if target.dtype != source.dtype:
        raise TypeError(f"out has type {target.dtype}, but x has {source.dtype}")
    if target.shape != shape:
        raise ValueError(f"out has shape {target.shape}, but the result has {shape}")
    if target.device != source.device:
        raise ValueError("out and x are on different devices")
    if target.same_elements(source):
        source.writable = True  # x may be a read-only view of out
        return source
    if target.overlaps(source):
        raise ValueError("out overlaps x without being the same elements")
    return target

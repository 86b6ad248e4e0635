"""Checks of single arguments. Each raises TypeError or ValueError, and says what is wrong."""

import numbers
import operator
from collections.abc import Iterable
from typing import Any

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._numbers import has_gaps
from clique_client._runtime import cuda_driver

_LONGEST_TIMEOUT = 1e8  # about three years; longer ones overflow gRPC's deadlines


def integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    number = operator.index(value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, got {number}")
    return number


def rank(name: str, value: object, size: int) -> int:
    number = integer(name, value)
    if not 0 <= number < size:
        raise ValueError(f"{name} must be a rank from 0 to {size - 1}, got {number}")
    return number


def tag(value: object) -> int:
    if (number := integer("tag", value)) < 0:
        raise ValueError(f"tag must not be negative, got {number}")
    return number


def seconds(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, got {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be positive, got {timeout!r}")
    return min(float(timeout), _LONGEST_TIMEOUT)


def lengths(name: str, values: Any) -> tuple[int, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str):
        raise TypeError(f"{name} must be a sequence of integers, got {values!r}")
    result = tuple(integer(f"each of {name}", value) for value in values)
    if any(value < 0 for value in result):
        raise ValueError(f"{name} must not be negative, got {list(result)}")
    return result


def counts(name: str, values: object, size: int) -> tuple[int, ...]:
    result = lengths(name, values)
    if len(result) != size:
        raise ValueError(f"{name} must have one entry for each of {size} ranks, got {len(result)}")
    return result


def cut(name: str, values: object, view: View, size: int) -> tuple[int, ...]:
    """How many of an array's rows go to each rank."""
    if not view.shape:
        raise ValueError("x has no axis 0 to split")
    rows = view.shape[0]
    if values is None:
        if rows % size:
            advice = f": give {name}" if name else ""
            raise ValueError(f"{rows} rows do not divide among {size} ranks{advice}")
        return (rows // size,) * size
    result = counts(name, values, size)
    if sum(result) != rows:
        raise ValueError(f"{name} add up to {sum(result)}, but x has {rows} rows")
    return result


def device(value: Any) -> int | None:
    """The CUDA device that a string, a number or a library's device object names; None is host."""
    if value is None:
        return None
    number = getattr(value, "id", value)  # cupy.cuda.Device
    if not isinstance(number, int) or isinstance(number, bool):
        kind, colon, index = str(value).partition(":")
        if kind == "cpu":
            return None
        if kind != "cuda" or (colon and not index.isdecimal()):
            raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {value!r}")
        number = int(index) if colon else cuda_driver().current_device()
    if not 0 <= number < (count := cuda_driver().device_count()):
        raise ValueError(f"there is no CUDA device {number}: this process sees {count}")
    return number


def writable(view: View, name: str) -> View:
    if view.immutable:
        raise TypeError(f"{name} is immutable, or cannot show that it is not: give another as out")
    if not view.writable:
        raise ValueError(f"{name} is read-only, so it cannot take the result")
    if view.device is not None and has_gaps(view.dtype):
        raise TypeError(f"{name} has gaps between its fields, which a GPU call would overwrite")
    if view.overlaps_itself():
        raise ValueError(f"{name} overlaps itself, so it cannot take the result")
    return view


def output(
    out: object, source: View, shape: tuple[int, ...], own_offset: int | None
) -> tuple[View, object]:
    """The array that takes a result, made if `out` is None, and its view.

    It may share memory with the source only by starting `own_offset` bytes after it, which is
    where this rank's part of the data already is.
    """
    if out is None:
        out = source.allocate(shape)
        target = _arrays.view(out)
        if target.device is not None:  # the allocator vouches for it on this stream only
            target.producer = target.current_stream(target.device)
        return target, out
    target = writable(_arrays.view(out), "out")
    if target.dtype != source.dtype:
        raise TypeError(f"out has type {target.dtype}, but x has {source.dtype}")
    if target.shape != shape:
        raise ValueError(f"out has shape {target.shape}, but the result has {shape}")
    if target.device != source.device:
        raise ValueError("out and x are on different devices")
    if own_offset == 0 and target.same_elements(source):
        source.writable = True  # x may be a read-only view of out
        return source, out
    contiguous = source.strides is None and target.strides is None
    in_place = contiguous and target.address - source.address == own_offset
    if target.nbytes and source.nbytes and not in_place and target.overlaps(source):
        raise ValueError("out overlaps x without being the same elements, or this rank's part")
    return target, out

"""Where an array's elements are."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True)
class View:
    owner: object  # keeps the memory alive
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None if C-contiguous
    dtype: np.dtype[np.generic]
    writable: bool = True
    device: int | None = None  # the CUDA device's number, or None for the host
    current_stream: Callable[[int], int] = lambda device: 0  # of the array's own library
    producer: int | None = None  # a stream that may still be writing the array
    maker: Callable[[Any, tuple[int, ...]], Any] | None = None  # makes an array like `owner`
    immutable: bool = False  # by its type, where `writable` is by its flags
    count: int = field(init=False)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.count = math.prod(self.shape)
        self.nbytes = self.count * self.dtype.itemsize
        if self.strides is not None and len(self.axes()) == 1:
            self.strides = None

    def axes(self) -> list[tuple[int, int]]:
        """(length, stride) pairs that visit the bytes in order; the last is a contiguous run."""
        if self.strides is None or not self.nbytes:
            return [(self.nbytes, 1)]
        merged = [(self.dtype.itemsize, 1)]
        for length, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            inner_length, inner_stride = merged[-1]
            if stride == inner_length * inner_stride:
                merged[-1] = (length * inner_length, inner_stride)
            elif length > 1:
                merged.append((length, stride))
        return merged[::-1]

    def extent(self) -> tuple[int, int]:
        """The lowest address of the array, and one past the highest."""
        reaches = [(length - 1) * stride for length, stride in self.axes()] if self.nbytes else []
        low = self.address + sum(reach for reach in reaches if reach < 0)
        return low, low + sum(map(abs, reaches)) + bool(self.nbytes)

    def allocate(self, shape: tuple[int, ...]) -> Any:
        """A new array on the same device: of the same library, or else NumPy's or CuPy's."""
        if self.maker:
            return self.maker(self.owner, shape)
        if self.device is None:
            return np.empty(shape, self.dtype)
        import cupy

        with cupy.cuda.Device(self.device):
            return cupy.empty(shape, self.dtype)

    def wrap(self) -> Any:
        """The elements as a NumPy or CuPy array, which keeps the owner alive."""
        if self.device is None:
            return self.numpy().view(self.dtype)
        import cupy

        low, high = self.extent()
        memory = cupy.cuda.UnownedMemory(low, high - low, self.owner, self.device)
        pointer = cupy.cuda.MemoryPointer(memory, self.address - low)
        return cupy.ndarray(self.shape, self.dtype, pointer, self.strides)

    def overlaps(self, other: "View") -> bool:
        """Whether the two share a byte. Never False when they do."""
        if self.strides is None and other.strides is None:
            return -other.nbytes < other.address - self.address < self.nbytes
        try:
            return bool(np.shares_memory(self.numpy(), other.numpy(), max_work=100_000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def same_elements(self, other: "View") -> bool:
        return self.address == other.address and self.axes() == other.axes()

    def overlaps_itself(self) -> bool:
        if self.strides is None:
            return False
        axes = sorted((abs(stride), length) for length, stride in self.axes() if length > 1)
        span, nested = 1, True
        for stride, length in axes:
            nested &= stride >= span
            span += stride * (length - 1)
        if nested or span < self.nbytes:
            return not nested
        offsets = np.zeros(1, np.int64)  # interleaved axes: only a count can tell
        for length, stride in zip(self.shape, self.strides, strict=True):
            offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
        return bool((np.diff(np.sort(offsets)) < self.dtype.itemsize).any())

    def unpack(self, packed: NDArray[Any]) -> None:
        """On the host: overwrite the elements, field by field, with an array like `numpy()`."""
        kind = self.dtype if self.dtype.names else packed.dtype
        self.numpy().view(kind)[...] = packed.view(kind)

    def numpy(self) -> NDArray[Any]:
        """The elements as opaque bytes. Of a GPU array, only the layout may be used."""
        interface = {
            "version": 3,
            "data": (self.address or 1, not self.writable),  # an empty array may have no address
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|u{size}"
            if (size := self.dtype.itemsize) in (1, 2, 4, 8)
            else f"|V{size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

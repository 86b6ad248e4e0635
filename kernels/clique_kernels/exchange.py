"""The layout of an expert exchange's buffers, and the structs of `cuda/exchange.cuh`."""

import functools
import struct
from dataclasses import dataclass

from clique_kernels.shapes import GROUP

HEADER_BYTES = 256
_EXCHANGE = struct.Struct("7Q6I")
MATRIX = struct.Struct("QqqQ")  # data, the two strides, type
DISPATCH = struct.Struct("6Q")  # follows those two: x, tokens, scales, counts, rows, count
COMBINE = struct.Struct("3Q2I")  # likewise: y, rows, out, count, codec


@dataclass(frozen=True)
class Layout:
    rank: int
    size: int
    local_experts: int
    hidden: int
    max_tokens: int
    top_k: int

    @property
    def groups(self) -> int:
        """In a token, counting one that is not whole."""
        return -(-self.hidden // GROUP)

    @property
    def all_tokens(self) -> int:
        return self.size * self.max_tokens

    @property
    def nbytes(self) -> int:
        """Of one rank's buffer."""
        return HEADER_BYTES + 2 * self._lengths[0]

    def pack(self, buffers: int, stride: int) -> bytes:
        shape = (self.rank, self.size, self.local_experts, self.hidden, self.max_tokens, self.top_k)
        return _EXCHANGE.pack(buffers, stride, HEADER_BYTES, *self._lengths, *shape)

    @functools.cached_property
    def _lengths(self) -> tuple[int, int, int, int]:
        """Of a half, of its table, of a row, and of the values in a row."""
        choices, values = self.max_tokens * self.top_k, 2 * GROUP * self.groups
        table, pitch = _whole_lines(4 * choices), values + _whole_lines(4 * self.groups)
        return table + choices * pitch, table, pitch, values


def _whole_lines(nbytes: int) -> int:
    return -(-nbytes // 128) * 128

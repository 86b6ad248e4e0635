"""Writes down what a call queues, for the extension to queue again (`recipes.h`).

What changes from call to call is written as stand-ins: the ticket, and the ranks' arrays.
"""

from collections.abc import Sequence

from clique_kernels.launch import Diverted, Kernels, array_words

TICKET = 2**32 - 1
_LAUNCH, _WRITE_WORD, _WAIT_FOR_ANY_BIT = range(3)


def array(rank: int, side: int) -> int:
    """The stand-in for a rank's source (side 0) or target (1). Offsets can be added to it."""
    return (2 * rank + side + 1) << 56


class Script:
    """Takes the place of a runtime, and queues nothing."""

    def __init__(self, common: Kernels) -> None:
        self.actions: list[tuple[int, int, int, int, bytes, Sequence[int]]] = []
        self._common = common
        self._names: dict[int, str] = {}

    def noting(self, kernels: Kernels) -> Kernels:
        self._names |= {function: name for name, function in kernels.functions.items()}
        return Diverted(kernels, self._launch)

    def common_kernels(self) -> Kernels:
        return self.noting(self._common)

    def _launch(
        self, function: int, blocks: int, threads: int, argument: bytes, stream: int
    ) -> None:
        words = memoryview(argument).cast("Q")
        stand_ins = [index for index in array_words(self._names[function]) if words[index]]
        self.actions.append((_LAUNCH, function, blocks, threads, argument, stand_ins))

    def write_word(self, stream: int, address: int, value: int) -> None:
        self.actions.append((_WRITE_WORD, address, value, 0, b"", ()))

    def wait_for_any_bit(self, stream: int, address: int) -> None:
        self.actions.append((_WAIT_FOR_ANY_BIT, address, 0, 0, b"", ()))

"""Writes down what a call queues, for the extension to queue again (`recipes.h`).

What changes from call to call is written as stand-ins: the ticket, and the ranks' arrays.
"""

from clique_kernels.launch import Diverted, Kernels

TICKET = 2**32 - 1
_LAUNCH, _WRITE_WORD, _WAIT_FOR_ANY_BIT = range(3)


def array(rank: int, side: int) -> int:
    """The stand-in for a rank's source (side 0) or target (1). Offsets can be added to it."""
    return (2 * rank + side + 1) << 56


class Script:
    """Takes the place of a runtime, and queues nothing."""

    def __init__(self, common: Kernels) -> None:
        self.actions: list[tuple[int, int, int, int, bytes]] = []
        self._common = common

    def noting(self, kernels: Kernels) -> Kernels:
        return Diverted(kernels, self._launch)

    def common_kernels(self) -> Kernels:
        return self.noting(self._common)

    def _launch(
        self, function: int, blocks: int, threads: int, argument: bytes, stream: int
    ) -> None:
        self.actions.append((_LAUNCH, function, blocks, threads, argument))

    def write_word(self, stream: int, address: int, value: int) -> None:
        self.actions.append((_WRITE_WORD, address, value, 0, b""))

    def wait_for_any_bit(self, stream: int, address: int) -> None:
        self.actions.append((_WAIT_FOR_ANY_BIT, address, 0, 0, b""))

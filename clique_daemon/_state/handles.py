"""The descriptors behind one user's handles, which cannot travel as bytes."""

import os
from collections import OrderedDict
from collections.abc import Hashable

CAPACITY = 4096


class HandleCache:
    """Bounded, least recently used first. It owns the descriptors that it is given.

    A rank that has mapped the memory needs the descriptor no more, so eviction harms no call.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[int, tuple[Hashable, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, handle: int, owner: Hashable, fd: int) -> None:
        self._evict(handle)
        self._entries[handle] = (owner, fd)
        if len(self._entries) > self._capacity:
            self._evict(next(iter(self._entries)))

    def get(self, handle: int) -> int | None:
        if handle not in self._entries:
            return None
        self._entries.move_to_end(handle)
        return self._entries[handle][1]

    def drop(self, handle: int, owner: Hashable) -> None:
        if handle in self._entries and self._entries[handle][0] == owner:
            self._evict(handle)

    def drop_all(self, owner: Hashable) -> None:
        for handle in list(self._entries):
            self.drop(handle, owner)

    def _evict(self, handle: int) -> None:
        if entry := self._entries.pop(handle, None):
            os.close(entry[1])

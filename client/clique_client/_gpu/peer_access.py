"""Whether one GPU may use another's memory."""

import contextlib
import ctypes
import os

from clique_client._core import process_state
from clique_client._runtime.base import DeviceError, Runtime

SETTING = "CLIQUE_PEER_ACCESS"
TURNED_OFF = f"{SETTING} is 0"
_MARK = 0xC11C_0E55
_warned: list[str] = []
_known_words: dict[int, tuple[int, bytes]] = {}  # by device: the address and the handle


def is_allowed() -> bool:
    if (value := os.environ.get(SETTING) or "1") not in ("0", "1"):
        raise ValueError(f"{SETTING} must be 0 or 1, got {value!r}")
    return value == "1"


def warn_of_fallback(why: str) -> None:
    """Once in a process, and not if the user has asked for it."""
    if TURNED_OFF not in why and not _warned:
        _warned.append(why)
        process_state.warn(f"GPU data goes through host memory, which is slow: {why}")


def _make_known_word(runtime: Runtime) -> tuple[int, bytes]:
    """Never freed: see `small_allocations.py`."""
    address, stream = runtime.allocate(4), runtime.create_stream()
    try:
        runtime.fill(address, _MARK, 1, stream)
        runtime.synchronize_stream(stream)
    finally:
        runtime.destroy_stream(stream)
    exported = runtime.export(address)
    return address, exported[2] if exported else b""


class Probe:
    """A driver may grant access that does not work, so a rank first reads a known word of its
    peer's."""

    def __init__(self, runtime: Runtime, cleanup: contextlib.ExitStack) -> None:
        self._runtime = runtime
        self._cleanup = cleanup
        self._complaints: dict[int, str | None] = {}
        self._stream = runtime.create_stream()
        cleanup.callback(runtime.destroy_stream, self._stream)
        self._copy = runtime.allocate(4)
        cleanup.callback(runtime.free, self._copy)
        if runtime.device not in _known_words:
            _known_words.setdefault(runtime.device, _make_known_word(runtime))
        self.offer = _known_words[runtime.device]

    def complaint(self, peer: int, offer: tuple[int, bytes], same_process: bool) -> str | None:
        """Why this rank cannot read the memory of the peer that has made this offer."""
        if peer not in self._complaints:
            self._complaints[peer] = self._try(peer, *offer, same_process)
        return self._complaints[peer]

    def _try(self, peer: int, address: int, handle: bytes, same_process: bool) -> str | None:
        runtime, copy, word = self._runtime, self._copy, ctypes.c_uint32()
        try:
            theirs = runtime.reach_own(address) if same_process else runtime.open_handle(handle)
        except DeviceError as error:
            return f"there is no peer access to rank {peer}: {error}"
        if not same_process:
            self._cleanup.callback(runtime.close_handle, theirs)
        runtime.fill(copy, 0, 1, self._stream)
        runtime.common_kernels().strided(theirs, [(4, 1)], 0, 4, copy, False, self._stream)
        runtime.copy(ctypes.addressof(word), copy, 4, self._stream)
        return None if word.value == _MARK else f"peer access to rank {peer} does not work"

"""What ranks tell each other outside their calls. Telling never waits."""

import datetime
import json
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from clique_client._multinode.gloo import Link
from clique_client._multinode.transfers import BrokenLinkError, Transfer

# A message leaves at once only if its receive is posted. The last two kinds are sent once and
# have a receive each, so they arrive even if their sender exits right away, and ahead of that news.
_CHANNELS = _CHATTER, _VERDICT, _FAREWELL = range(3)
_LONGEST_TEXT = 600
_FLUSHING = datetime.timedelta(seconds=1)
_ARRIVING_SECONDS = 10.0  # from a message's first byte to its last


class Progress(NamedTuple):
    calls: int  # that a rank has begun
    signed: bytes  # the last of them, if its signature is known


class Notices:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.progress = Progress(0, b"")
        self.answers: dict[int, tuple[int, Progress]] = {}  # with the ping that is answered
        self.is_waiting: Callable[[], bool] = lambda: False
        self.waiting: dict[int, bool] = {}  # whether a peer was in a call as it last answered
        self.verdicts: dict[int, tuple[str, str, list[int]]] = {}  # type, text and culprits
        self.farewells: dict[int, tuple[int, bool]] = {}  # calls made; whether it has shrunk
        self.board: dict[str, bytes] = {}
        self.unreachable: set[int] = set()
        self._pings = 0
        self._lock = threading.RLock()
        # Room for a text, or for Gloo's addresses in hex, or for a list of all ranks.
        longest = 12 * _LONGEST_TEXT + 32 * link.size
        self._inbox = np.zeros((link.size, len(_CHANNELS), longest), np.uint8)
        self._posted: dict[tuple[int, int], Transfer] = {}
        self._heard = [0] * link.size
        # A transfer must be kept until it has left. A peer's chatter says how much it has heard.
        self._chatter: list[deque[Transfer]] = [deque() for _ in range(link.size)]
        self._confirmed = [0] * link.size
        self._last_words: list[Transfer] = []
        for peer in link.peers:
            for channel in _CHANNELS:
                self._listen(peer, channel)

    def ping(self, peers: Iterable[int]) -> int:
        """Returns the number that the answers will carry. A dead peer becomes `unreachable`."""
        with self._lock:
            self._pings += 1
            self._tell(peers, _CHATTER, "ping", self._pings)
            return self._pings

    def write(self, peers: Iterable[int], key: str, value: bytes) -> None:
        self.board[key] = value
        self._tell(peers, _CHATTER, "board", key, value.hex())

    def tell_verdict(self, kind: str, text: str, culprits: list[int]) -> None:
        self.verdicts[self.link.rank] = (kind, text, culprits)
        self._tell(self.link.peers, _VERDICT, "verdict", kind, text[:_LONGEST_TEXT], culprits)

    def close(self, shrunk: bool) -> None:
        self._tell(self.link.peers, _FAREWELL, "farewell", self.progress.calls, shrunk)
        with self._lock:
            for transfer in self._last_words:
                transfer.end_within(_FLUSHING)
            self.link.close()
            self._posted.clear()
            self._last_words.clear()
            self._chatter = [deque() for _ in self._chatter]

    def poll(self) -> None:
        """Gloo cannot say whether a receive has ended, but a message's first byte is never 0."""
        with self._lock:
            first_bytes = self._inbox[:, :, 0].copy()  # NumPy raises if they change as it searches
            for peer, channel in np.argwhere(first_bytes).tolist():
                slot = self._inbox[peer, channel]
                try:
                    self.link.wait([self._posted.pop((peer, channel))], _ARRIVING_SECONDS)
                    heard, kind, *words = json.loads(slot.tobytes().rstrip(b"\0"))
                except (BrokenLinkError, KeyError):
                    self.unreachable.add(peer)
                    continue
                finally:
                    slot[:] = 0
                if channel == _CHATTER:
                    self._heard[peer] += 1
                    self._listen(peer, channel)
                    while self._confirmed[peer] < heard:
                        self._confirmed[peer] += 1
                        self._chatter[peer].popleft()
                self._take(peer, kind, words)

    def _take(self, peer: int, kind: str, words: list[Any]) -> None:
        if kind == "ping":
            calls, signed = self.progress
            self._tell([peer], _CHATTER, "answer", words[0], calls, signed.hex(), self.is_waiting())
        elif kind == "answer":
            self.waiting[peer] = words[3]
            self.answers[peer] = (words[0], Progress(words[1], bytes.fromhex(words[2])))
        elif kind == "board":
            self.board[words[0]] = bytes.fromhex(words[1])
        elif kind == "verdict":
            self.verdicts[peer] = (words[0], words[1], words[2])
        else:
            self.farewells[peer] = (words[0], words[1])

    def _listen(self, peer: int, channel: int) -> None:
        slot = torch.from_numpy(self._inbox[peer, channel])
        try:
            self._posted[peer, channel] = self.link.receive(peer, slot, channel)
        except BrokenLinkError:
            self.unreachable.add(peer)

    def _tell(self, peers: Iterable[int], channel: int, *words: object) -> None:
        with self._lock:
            for peer in set(peers) - {self.link.rank}:
                text = bytearray(json.dumps([self._heard[peer], *words]).encode())
                kept = self._chatter[peer] if channel == _CHATTER else self._last_words
                try:
                    message = torch.frombuffer(text, dtype=torch.uint8)
                    kept.append(self.link.send(peer, message, channel))
                except BrokenLinkError:
                    self.unreachable.add(peer)


class TeamBoard:
    """A `Board` for some of the ranks of a clique that is already connected."""

    def __init__(self, notices: Notices, members: list[int], name: str) -> None:
        self._notices = notices
        self._members = members
        self._name = name

    def write(self, key: str, value: bytes) -> None:
        self._notices.write(self._members, f"{self._name}/{key}", value)

    def read(self, key: str) -> bytes | None:
        self._notices.poll()
        return self._notices.board.get(f"{self._name}/{key}")

    def clear(self) -> None:
        for key in list(self._notices.board):
            if key.startswith(f"{self._name}/"):
                del self._notices.board[key]

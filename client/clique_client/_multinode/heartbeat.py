"""Pings, failures and departures: what ranks tell each other outside their calls, on a link of
its own. Sending never waits."""

import datetime
import json
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from clique_client._multinode.gloo import Link
from clique_client._multinode.requests import BrokenLinkError, Request

# A message leaves at once only if its receive is posted. The last two kinds are sent once and
# have a receive each, so they arrive even if their sender exits right away, and ahead of that news.
_CHANNELS = _ROUTINE, _FAILURE, _DEPARTURE = range(3)
_LONGEST_TEXT = 600
_FLUSHING = datetime.timedelta(seconds=1)
_ARRIVING_SECONDS = 10.0  # from a message's first byte to its last


class Progress(NamedTuple):
    calls: int  # that a rank has begun
    signed: bytes  # the last of them, if its signature is known


class Answer(NamedTuple):
    ping: int  # the number of the one that it answers
    progress: Progress
    is_waiting: bool  # in a call


class Heartbeat:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.progress = Progress(0, b"")
        self.answers: dict[int, Answer] = {}
        self.is_waiting: Callable[[], bool] = lambda: False
        self.failures: dict[int, tuple[str, str, list[int]]] = {}  # type, text and culprits
        self.departures: dict[int, tuple[int, bool]] = {}  # calls made; whether it has shrunk
        self.store: dict[str, bytes] = {}
        self.unreachable: set[int] = set()
        self._pings = 0
        self._lock = threading.RLock()
        # Room for a text, or for Gloo's addresses in hex, or for a list of all ranks.
        longest = 12 * _LONGEST_TEXT + 32 * link.size
        self._inbox = np.zeros((link.size, len(_CHANNELS), longest), np.uint8)
        self._posted: dict[tuple[int, int], Request] = {}
        self._heard = [0] * link.size
        # A request must be kept until it has left. Each message says how many its sender has had.
        self._unconfirmed: list[deque[Request]] = [deque() for _ in range(link.size)]
        self._confirmed = [0] * link.size
        self._final: list[Request] = []
        for peer in link.peers:
            for channel in _CHANNELS:
                self._listen(peer, channel)

    def ping(self, peers: Iterable[int]) -> int:
        """Returns the number that the answers will carry. A dead peer becomes `unreachable`."""
        with self._lock:
            self._pings += 1
            self._send(peers, _ROUTINE, "ping", self._pings)
            return self._pings

    def write(self, peers: Iterable[int], key: str, value: bytes) -> None:
        self.store[key] = value
        self._send(peers, _ROUTINE, "store", key, value.hex())

    def report_failure(self, kind: str, text: str, culprits: list[int]) -> None:
        self.failures[self.link.rank] = (kind, text, culprits)
        self._send(self.link.peers, _FAILURE, "failure", kind, text[:_LONGEST_TEXT], culprits)

    def close(self, shrunk: bool) -> None:
        self._send(self.link.peers, _DEPARTURE, "departure", self.progress.calls, shrunk)
        with self._lock:
            for request in self._final:
                request.end_within(_FLUSHING)
            self.link.close()
            self._posted.clear()
            self._final.clear()
            self._unconfirmed = [deque() for _ in self._unconfirmed]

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
                if channel == _ROUTINE:
                    self._heard[peer] += 1
                    self._listen(peer, channel)
                    while self._confirmed[peer] < heard:
                        self._confirmed[peer] += 1
                        self._unconfirmed[peer].popleft()
                self._take(peer, kind, words)

    def _take(self, peer: int, kind: str, words: list[Any]) -> None:
        if kind == "ping":
            calls, signed = self.progress
            self._send([peer], _ROUTINE, "answer", words[0], calls, signed.hex(), self.is_waiting())
        elif kind == "answer":
            ping, calls, text, is_waiting = words
            self.answers[peer] = Answer(ping, Progress(calls, bytes.fromhex(text)), is_waiting)
        elif kind == "store":
            self.store[words[0]] = bytes.fromhex(words[1])
        elif kind == "failure":
            self.failures[peer] = (words[0], words[1], words[2])
        else:
            self.departures[peer] = (words[0], words[1])

    def _listen(self, peer: int, channel: int) -> None:
        slot = torch.from_numpy(self._inbox[peer, channel])
        try:
            self._posted[peer, channel] = self.link.receive(peer, slot, channel)
        except BrokenLinkError:
            self.unreachable.add(peer)

    def _send(self, peers: Iterable[int], channel: int, *words: object) -> None:
        with self._lock:
            for peer in set(peers) - {self.link.rank}:
                text = bytearray(json.dumps([self._heard[peer], *words]).encode())
                kept = self._unconfirmed[peer] if channel == _ROUTINE else self._final
                try:
                    message = torch.frombuffer(text, dtype=torch.uint8)
                    kept.append(self.link.send(peer, message, channel))
                except BrokenLinkError:
                    self.unreachable.add(peer)


class TeamStore:
    """A `Store` for some of the ranks of a clique that is already connected."""

    def __init__(self, heartbeat: Heartbeat, members: list[int], name: str) -> None:
        self._heartbeat = heartbeat
        self._members = members
        self._name = name

    def set(self, key: str, value: bytes) -> None:
        self._heartbeat.write(self._members, f"{self._name}/{key}", value)

    def check(self, keys: list[str]) -> bool:
        self._heartbeat.poll()
        return all(f"{self._name}/{key}" in self._heartbeat.store for key in keys)

    def get(self, key: str) -> bytes:
        return self._heartbeat.store[f"{self._name}/{key}"]

    def clear(self) -> None:
        for key in list(self._heartbeat.store):
            if key.startswith(f"{self._name}/"):
                del self._heartbeat.store[key]

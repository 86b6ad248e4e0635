"""Gloo's connections between all ranks. They only move bytes."""

import contextlib
import datetime
import enum
import math
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from clique_client._calls.call import digest
from clique_client._core.errors import CliqueError, UnsupportedError
from clique_client._multinode.backoff import absent, backoff
from clique_client._multinode.requests import BrokenLinkError, Request, Waiters

Parts = Sequence[tuple[int, Tensor]]  # with the peer that each goes to or comes from

_CONNECTING = datetime.timedelta(seconds=30)
_AT_ONCE = datetime.timedelta(milliseconds=1)
_UNUSED_TAG = 2**31 - 1
_TAGS_OF_A_USE = 2**29


class Use(enum.IntEnum):
    """Gloo matches by tag and in order. Its tags have 31 bits, and each use has a range of them."""

    COLLECTIVE = 0
    MESSAGE_LABEL = 1
    MESSAGE_DATA = 2

    def tag(self, key: object) -> int:
        return self * _TAGS_OF_A_USE + digest(key) % _TAGS_OF_A_USE


class Store(Protocol):
    """Where ranks that are not yet connected leave their addresses. torch's stores will do."""

    def set(self, key: str, value: bytes) -> None: ...
    def check(self, keys: list[str]) -> bool: ...
    def get(self, key: str) -> bytes: ...


class Link:
    def __init__(self, group: Any, sockets: dict[int, int]) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self.peers = [peer for peer in range(self.size) if peer != self.rank]
        self.bytes_sent = 0
        self.tag = 0  # of exchanges
        self._group = group
        self._sockets = sockets
        self._waiters = Waiters()
        # Gloo's thread may use an unfinished transfer's memory until the link is severed.
        self._unfinished: dict[int, list[Request]] = {}

    def send(self, peer: int, tensor: Tensor, tag: int) -> Request:
        self.bytes_sent += tensor.nbytes
        return self._post("send", peer, tensor, tag)

    def receive(self, peer: int, tensor: Tensor, tag: int) -> Request:
        """A shorter message will do. A longer one ends the process, so sizes are agreed first."""
        return self._post("recv", peer, tensor, tag)

    def wait(self, requests: Sequence[Request], seconds: float = math.inf) -> None:
        self._waiters.wait(requests, seconds)

    def start(self, sends: Parts, receives: Parts) -> Callable[[], None]:
        """Begins an exchange, and returns the function that waits for it."""
        started: list[Request] = []
        self._unfinished[id(started)] = started
        for begin, parts in ((self.receive, receives), (self.send, sends)):
            started.extend(begin(peer, part, self.tag) for peer, part in parts if part.numel())

        def wait() -> None:
            self.wait(started)
            self._unfinished.pop(id(started), None)

        return wait

    def exchange(self, sends: Parts, receives: Parts) -> None:
        self.start(sends, receives)()

    def sever(self) -> None:
        """Close the connections, which ends every wait. Gloo does that only on a timeout."""
        for peer in self.peers:
            with contextlib.suppress(BrokenLinkError):
                self.receive(peer, torch.empty(1, device="cpu"), _UNUSED_TAG).end_within(_AT_ONCE)
        self._waiters.release()
        self._unfinished.clear()

    def close(self) -> None:
        self.sever()
        self._group = None

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide its parent's death."""
        with open(os.devnull, "rb") as nothing:
            for fd, _ in self._sockets.items() & _network_sockets().items():
                os.dup2(nothing.fileno(), fd, inheritable=False)

    def _post(self, verb: str, peer: int, tensor: Tensor, tag: int) -> Request:
        if group := self._group:
            with contextlib.suppress(RuntimeError):
                return Request(peer, getattr(group, verb)([tensor], peer, tag))
        raise BrokenLinkError(peer)


def connect(
    store: Store,
    rank: int,
    size: int,
    address: str | None,
    timeout: float,
    check: Callable[[], None],
) -> tuple[Link, Link]:
    """Two links, so that one can be severed and the other say why."""
    gloo = dist.ProcessGroupGloo
    options = gloo._Options()
    options._threads, options._timeout = 1, _CONNECTING
    try:
        with _starting_batch_threads():
            options._devices = [_device(address)]
    except RuntimeError as error:
        raise UnsupportedError(f"Gloo cannot listen, see GLOO_SOCKET_IFNAME: {error}") from None

    def link(name: str) -> Link:
        before, addresses = _network_sockets(), _GlooStore(store, name, timeout, check)
        try:
            group = gloo(addresses, rank, size, options)
        except CliqueError:  # from the store
            raise
        except RuntimeError as error:
            check()
            raise UnsupportedError(f"Gloo cannot connect the nodes: {error}") from None
        return Link(group, dict(_network_sockets().items() - before.items()))

    return link("control"), link("data")


def _device(address: str | None) -> Any:
    gloo = dist.ProcessGroupGloo
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return gloo.create_device(interface=interface, lazy_init=False)
    if address:
        return gloo.create_device(hostname=address, lazy_init=False)
    return gloo.create_default_device(lazy_init=False)


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Gloo's thread inherits this policy. Without it, it preempts the thread whose lock it then
    spins on, which costs milliseconds a call when cores are few."""
    with contextlib.ExitStack() as restore:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class _GlooStore(dist.Store):  # type: ignore[misc]
    """As much of torch's store as Gloo needs. It sets one key, which ends in its rank."""

    def __init__(self, store: Store, name: str, timeout: float, check: Callable[[], None]) -> None:
        super().__init__()
        self._store = store
        self._name = name
        self._timeout = timeout
        self._check = check

    def set(self, key: str, value: bytes) -> None:
        self._store.set(f"{self._name}/{key}", value)

    def get(self, key: str) -> bytes:
        for _ in backoff(self._timeout):
            if self._store.check([f"{self._name}/{key}"]):
                return self._store.get(f"{self._name}/{key}")
            self._check()
        raise absent([int(key.rpartition("/")[2])], self._timeout)

    def wait(self, keys: Sequence[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


def _network_sockets() -> dict[int, int]:
    """This process's, as the inode of each descriptor. Gloo does not say which are its own."""
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("socket:"):
                # Called non-blocking, Python leaves the socket's mode alone.
                kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
                with socket.fromfd(fd, socket.AF_INET, kind) as copy:
                    if copy.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) != socket.AF_UNIX:
                        found[fd] = os.fstat(fd).st_ino
    return found

"""The control plane: ordered messages between ranks, over ZeroMQ, and the news of a death.

Each rank publishes at an address of its own, by which the others know it. They subscribe with
their own addresses as topics. So a rank's last words reach each peer on the very connection whose
end tells of its death. CURVE, with a key that comes from the job's secret, keeps strangers out.

A clique's teams and successors use its mesh. One thread owns the sockets, and runs the listeners.
"""

import contextlib
import hashlib
import json
import math
import os
import socket
import stat
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from clique_client._bootstrap.connection import Descriptor
from clique_client._core import process_state
from clique_client._core.errors import UnsupportedError
from clique_client._core.limits import require_room_for_grpc
from clique_client._core.threads import start_thread
from clique_kernels._host import awake_seconds

_TICK_SECONDS = 0.05
_FLUSHING_SECONDS = 1.0
# Told never to reconnect, ZeroMQ drops what it has received on a connection that ends.
_NEVER_MS = 10**8
_REMEMBERED_NAMES = 1024


class Listener(Protocol):
    def hear(self, sender: str, kind: str, *words: Any) -> None: ...
    def lose(self, address: str) -> None: ...
    def tick(self) -> None: ...
    def crash(self, error: Exception) -> None: ...


class Mesh:
    """It lasts while a name is open, as "" is at first. Other threads only `post`."""

    def __init__(self, host: str, secret: str) -> None:
        self.host = host
        self._key = z85.encode(
            hashlib.sha256(f"mesh/{secret}".encode(errors="surrogatepass")).digest()
        )
        require_room_for_grpc()  # ZeroMQ also aborts the process at a limit, and needs less
        self._context = zmq.Context()
        self._out = self.socket(zmq.XPUB, host, is_server=True)
        self._out.linger = round(1000 * _FLUSHING_SECONDS)
        try:
            self._out.bind(endpoint(host, 0))
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise UnsupportedError(f"cannot listen at {host}: {error}") from None
        self.address = self._out.getsockopt_string(zmq.LAST_ENDPOINT)
        self.served = {self.address}  # all the addresses at which it listens
        self._in = self.socket(zmq.SUB, host, is_server=False)
        self._in.reconnect_ivl = _NEVER_MS
        self._in.subscribe(f"{self.address} ")
        self._ends = self._in.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._peers: set[str] = set()
        self._subscribed: set[str] = set()
        self._unsent: dict[str, list[str]] = {}  # until the peer has subscribed
        self._listeners: dict[str, Listener | None] = {"": None}
        self._early: dict[str, list[list[Any]]] = {}  # for names that are not open yet
        self._closed: deque[str] = deque(maxlen=_REMEMBERED_NAMES)
        self._jobs: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._due = 0.0  # the next tick
        self._bell: Descriptor | None = Descriptor(os.eventfd(0, os.EFD_CLOEXEC))
        self.thread = start_thread(self._run, "clique-mesh")

    def socket(self, kind: int, host: str, *, is_server: bool) -> "zmq.Socket[bytes]":
        made: zmq.Socket[bytes] = self._context.socket(kind)
        made.linger = made.sndhwm = made.rcvhwm = 0
        made.handshake_ivl = 0  # a peer may be suspended for any time
        made.ipv6, made.backlog = ":" in host, socket.SOMAXCONN
        if is_server:
            made.curve_secretkey, made.curve_server = self._key, True
        else:
            made.curve_serverkey = zmq.curve_public(self._key)
            made.curve_publickey, made.curve_secretkey = zmq.curve_keypair()
        return made

    def post(self, job: Callable[..., object], *arguments: object) -> None:
        if bell := self._bell:
            self._jobs.append((job, arguments))
            os.eventfd_write(bell.fd, 1)

    def open(self, name: str, listener: Listener, peers: list[str]) -> None:
        self._listeners[name] = listener
        for address in peers:
            self.connect(address)
        for words in self._early.pop(name, ()):
            listener.hear(*words)

    def close(self, name: str, then: Callable[[], object] = lambda: None) -> None:
        """If it was the last name, `then` is called once all has been sent."""
        self._listeners.pop(name, None)
        self._closed.append(name)
        self._then = then
        if self._listeners:
            then()

    def tick_within(self, seconds: float) -> None:
        self._due = min(self._due, awake_seconds() + seconds)

    def connect(self, address: str) -> None:
        if address not in self._peers and address != self.address:
            self._peers.add(address)
            self._in.connect(address)

    def senders_to(self, name: str) -> set[str]:
        """Of a name that is not open. Any thread may ask."""
        return {sender for sender, *_ in self._early.get(name, ())}

    def reaches(self, address: str) -> bool:
        return address in self._peers

    def send(self, address: str, name: str, *words: object) -> None:
        text = f"{address} {json.dumps([name, self.address, *words])}"
        if address in self._subscribed:
            self._out.send_string(text)
        elif address in self._peers:
            self._unsent.setdefault(address, []).append(text)

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide its parent's death."""
        served, self.served, self._bell = self.served, set(), None
        kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK  # so that Python leaves the mode alone
        with open(os.devnull, "rb") as nothing:
            for fd in map(int, os.listdir("/proc/self/fd") if served else ()):
                with contextlib.suppress(OSError):
                    if stat.S_ISSOCK(os.fstat(fd).st_mode):
                        with socket.fromfd(fd, socket.AF_INET6, kind) as copy:
                            own = copy.getsockname()
                        if isinstance(own, tuple) and endpoint(*own[:2]) in served:
                            os.dup2(nothing.fileno(), fd, inheritable=False)

    def _run(self) -> None:
        process_state.join_at_exit()
        assert self._bell
        bell, poller = self._bell.fd, zmq.Poller()
        for source in (self._out, self._in, self._ends, bell):
            poller.register(source, zmq.POLLIN)
        busy = awake_seconds()
        while self._listeners or (self._unsent and awake_seconds() - busy < _FLUSHING_SECONDS):
            try:
                nap = max(self._due - awake_seconds(), 0)
                ready = dict(poller.poll(0 if self._jobs else math.ceil(1000 * nap)))
                if bell in ready:
                    os.eventfd_read(bell)
                self._serve(ready)
                busy = awake_seconds() if self._listeners else busy
                if (now := awake_seconds()) >= self._due:
                    self._due = now + _TICK_SECONDS
                    self._tell_all("tick")
            except Exception as error:
                self._tell_all("crash", error)
        self._bell = None
        self._in.disable_monitor()
        self._ends.close(0)
        self._context.destroy()
        self._then()

    def _serve(self, ready: dict[Any, int]) -> None:
        while self._out in ready and self._out.poll(0):
            note = self._out.recv_string()
            if note[0] == "\1":
                self._subscribed.add(address := note[1:-1])
                self.connect(address)
                for text in self._unsent.pop(address, ()):
                    self._out.send_string(text)
            else:
                self._subscribed.discard(note[1:-1])
        ended = []
        while self._ends in ready and self._ends.poll(0):
            ended.append(recv_monitor_message(self._ends)["endpoint"].decode())
        with contextlib.suppress(zmq.Again):
            while ended or self._in in ready:
                name, *words = json.loads(self._in.recv(zmq.NOBLOCK).partition(b" ")[2])
                if listener := self._listeners.get(name):
                    listener.hear(*words)
                elif name not in self._closed:
                    self._early.setdefault(name, []).append(words)
        for address in self._peers.intersection(ended):
            self._peers.remove(address)
            self._unsent.pop(address, None)
            self._in.disconnect(address)
            self._tell_all("lose", address)
        while self._jobs:
            job, arguments = self._jobs.popleft()
            job(*arguments)

    def _tell_all(self, method: str, *arguments: object) -> None:
        for listener in filter(None, list(self._listeners.values())):
            getattr(listener, method)(*arguments)


def endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"

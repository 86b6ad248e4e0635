"""The event feed: a ZeroMQ XPUB socket whose subscriptions the daemon grants by hand.

A subscriber subscribes to its lease's token, in hex, and is given its user's topic in return.
Sending never waits: ZeroMQ drops what a slow subscriber has no room for.
"""

import asyncio
import dataclasses
import json
import secrets
import time
from collections import Counter

import zmq

from clique_daemon._state.events import Event
from clique_daemon._state.model import UnknownTokenError
from clique_daemon._state.registry import Registry

# ZeroMQ remembers all that a connection has ever subscribed to, granted or not.
UPLOAD_BYTES = 4096
_QUEUED_EVENTS = 1000
_BATCH = 64
_SUBSCRIBE, _CANCEL = b"\x01", b"\x00"


class Feed:
    def __init__(self, path: str, registry: Registry) -> None:
        self._registry = registry
        self._sent: Counter[int] = Counter()
        self._out_of_step = False
        self._loop = asyncio.get_running_loop()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.XPUB)
        self._socket.set(zmq.XPUB_MANUAL, 1)
        self._socket.set(zmq.SNDHWM, _QUEUED_EVENTS)
        self._socket.set(zmq.MAXMSGSIZE, UPLOAD_BYTES)
        try:
            self._socket.bind(f"ipc://{path}")
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise OSError(f"cannot bind {path}: {error}") from error
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._read()

    def publish(self, event: Event) -> None:
        self._sent[event.uid] += 1
        fields = dataclasses.asdict(event)
        fields |= {"clique": f"{event.clique:016x}", "sequence": self._sent[event.uid]}
        self._send(_topic(event.uid) + event.kind.encode(), fields)
        # The descriptor signals only changes, and a send may have swallowed one.
        self._loop.call_soon(self._read)

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._context.destroy(linger=0)

    def _send(self, topic: bytes, fields: dict[str, object]) -> None:
        self._socket.send_multipart([topic, json.dumps({"time": time.time(), **fields}).encode()])

    def _read(self) -> None:
        if self._socket.closed:
            return
        for _ in range(_BATCH):
            try:
                message = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                self._out_of_step = False
                return
            if not message.startswith((_SUBSCRIBE, _CANCEL)):
                # libzmq queues subscriptions and their senders apart, and any other message puts
                # the two out of step until both are empty: a grant would go to the wrong peer.
                self._out_of_step = True
            elif message.startswith(_SUBSCRIBE) and not self._out_of_step:
                self._grant(message[1:])
        self._loop.call_soon(self._read)

    def _grant(self, token: bytes) -> None:
        try:
            uid = self._registry.lease(bytes.fromhex(token.decode())).user.uid
        except (ValueError, UnknownTokenError):
            return
        greeting = f"subscribed/{secrets.token_hex(8)}".encode()
        self._socket.set(zmq.SUBSCRIBE, _topic(uid) if uid else b"uid/")
        self._socket.set(zmq.SUBSCRIBE, greeting)
        self._send(greeting, {"kind": "subscribed", "uid": uid})


def _topic(uid: int) -> bytes:
    return f"uid/{uid}/".encode()

"""How a newcomer finds a running clique across nodes.

All it knows is the rendezvous address. While a place is vacant, every rank and every newcomer tries
to listen there, and whoever succeeds passes each knock on to all the others. So the address
outlasts any one process. The answers go over the mesh.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from clique_client._bootstrap.lease import Check
from clique_client._core.errors import CliqueError, CollectiveTimeoutError, MismatchError
from clique_client._core.threads import NAP_SECONDS, Task
from clique_client._multinode.failure_detector import FailureDetector
from clique_client._multinode.mesh import Mesh, endpoint
from clique_client._multinode.topology import Member, Roster
from clique_kernels._host import awake_seconds
from clique_proto.layout import MAX_RANKS
from clique_proto.v1.lease_pb2 import Places

Address = tuple[str, int]
_NEWCOMER = "newcomer"  # its name on the mesh
_RECONNECT_MS = 50
_SILENT_SECONDS = 1.0  # after which a newcomer is taken for stopped
_DOUBT_SECONDS = 1.0  # an objection must last, as a replacement can outrun the news of a death


class _Relay:
    """On the mesh's thread."""

    def __init__(self, mesh: Mesh, address: Address) -> None:
        self._mesh, self._endpoint = mesh, endpoint(*address)
        self._server = mesh.socket(zmq.ROUTER, address[0], is_server=True)
        self._server.router_mandatory = True
        self._clients: set[bytes] | None = None  # once it listens
        self._own = mesh.socket(zmq.DEALER, address[0], is_server=False)
        self._own.probe_router = self._own.immediate = True
        self._own.reconnect_ivl = _RECONNECT_MS
        self._listen()
        self._own.connect(self._endpoint)

    def trade(self, knock: object = None) -> list[Any]:
        """Sends the knock, and returns those that have come."""
        with contextlib.suppress(zmq.Again):
            if knock:
                self._own.send_json(knock, zmq.NOBLOCK)
        self._listen()
        while self._clients is not None and self._server.poll(0):
            sender, text = self._server.recv_multipart()
            self._clients.add(sender)
            for client in list(self._clients) if text else ():
                try:
                    self._server.send_multipart([client, text])
                except zmq.ZMQError:
                    self._clients.discard(client)
        return [self._own.recv_json() for _ in iter(lambda: self._own.poll(0), 0)]

    def close(self) -> None:
        self._own.close()
        self._server.close()
        self._mesh.served.discard(self._endpoint)

    def _listen(self) -> None:
        if self._clients is None:
            with contextlib.suppress(zmq.ZMQError):  # another does, or it is another machine's
                self._server.bind(self._endpoint)
                self._mesh.served.add(self._endpoint)
                self._clients = set()


class WaitingRoom:
    """A rank's part while its clique has vacant places. Every rank keeps a list of who waits,
    and passes each change to `show`. Rank 0 answers them, and `grow` goes by its list."""

    def __init__(
        self, detector: FailureDetector, address: Address, show: Callable[[list[Member]], None]
    ) -> None:
        self._detector, self._show = detector, show
        self._waiting: dict[int, tuple[Member, float]] = {}  # by place, with its last knock
        detector.mesh.post(self._open, address)

    def newcomers(self) -> str:
        """For `with_newcomers`. Empty if there are none."""
        found = self._members()
        return json.dumps(found) if found and self._detector.rank == 0 else ""

    def _members(self) -> list[Member]:
        return sorted(member for member, _ in self._waiting.copy().values())

    def _open(self, address: Address) -> None:
        if not self._detector.halted:
            self._relay = _Relay(self._detector.mesh, address)
            self._detector.on_tick.append(self._tick)
            self._detector.on_halt.append(self._relay.close)

    def _tick(self) -> None:
        detector, mesh, now = self._detector, self._detector.mesh, awake_seconds()
        answers, before = detector.rank == 0, self._members()
        for *words, size in [] if detector.halted else self._relay.trade():
            member = Member(*words)
            objection = self._objection(member, size)
            if answers:
                mesh.connect(member.address)
                mesh.send(member.address, _NEWCOMER, "objection", objection)
            if not objection:
                self._waiting[member.place] = (member, now)
        for place, (member, knocked) in list(self._waiting.items()):
            if now - knocked > _SILENT_SECONDS or (answers and not mesh.reaches(member.address)):
                del self._waiting[place]
        if not detector.halted and (after := self._members()) != before:
            self._show(after)

    def _objection(self, member: Member, size: int) -> str:
        roster, place = self._detector.roster, member.place
        others = [each for each, _ in self._waiting.values() if each != member]
        if size != roster.places:
            return f"it began with {roster.places} ranks, but size is {size}"
        if any(each.place == place for each in roster.members):
            return f"place {place} is taken: its rank is alive, and has not been left out"
        if any(each.place == place for each in others):
            return f"another process is waiting for place {place}"
        if sum(each.node == member.node for each in roster.members + others) >= MAX_RANKS:
            return f"a node takes at most {MAX_RANKS} ranks"
        return ""


def places(roster: Roster, neighbours: list[int], waiting: Sequence[Member]) -> Places:
    """What a node's daemon shows of the whole clique."""
    held = [member.place for member in roster.members]
    return Places(
        held=[held[rank] for rank in neighbours],
        vacant=sorted(set(range(roster.places)) - set(held))[:MAX_RANKS],
        joined=[held[rank] for rank in roster.joined][:MAX_RANKS],
        wanted={each.place: each.address.rpartition("/")[2] for each in waiting[:MAX_RANKS]},
    )


def with_newcomers(roster: Roster, newcomers: str) -> Roster:
    members = roster.members + [Member(*words) for words in json.loads(newcomers)]
    return roster.derive("grown", sorted(members))


def welcome(mesh: Mesh, roster: Roster) -> None:
    """Every survivor does, since any may die. It follows the opening of the roster's clique."""
    for rank in roster.joined:
        mesh.post(mesh.send, roster.members[rank].address, _NEWCOMER, "welcome", roster)


class Newcomer:
    def __init__(self, mesh: Mesh, address: Address, member: Member, size: int) -> None:
        self._mesh, self._address, self._knock = mesh, address, [*member, size]
        self._roster = Task[Roster]()
        self._objection: str | None = None  # the latest, once the clique has answered
        self._since = 0.0

    def wait(self, seconds: float, patience: float, check: Check) -> Roster | None:
        """None if no clique has answered within its patience."""
        start = awake_seconds()
        try:
            self._mesh.post(self._open)
            while (waited := awake_seconds() - start) < seconds:
                if self._roster.wait(NAP_SECONDS):
                    return self._roster.result()
                if self._objection is None and waited >= patience:
                    return None
                check()
        finally:
            self._mesh.post(self._close)
        host, port = self._address
        text = f"no clique of this job and user with a vacant place answers at {host}:{port}"
        if self._objection is not None:
            text = self._objection or "its ranks did not call grow in time"
        raise CollectiveTimeoutError(f"cannot rejoin the clique: {text}")

    def hear(self, sender: str, kind: str, *words: Any) -> None:
        if kind == "welcome":
            self._roster.finish(Roster.load(words[0]))
        elif words[0] != self._objection:
            self._objection, self._since = words[0], awake_seconds()
        elif words[0] and awake_seconds() - self._since >= _DOUBT_SECONDS:
            self._roster.fail(MismatchError(f"cannot rejoin the clique: {words[0]}"))

    def lose(self, address: str) -> None:
        """Another rank will answer."""

    def tick(self) -> None:
        self._relay.trade(self._knock)

    def crash(self, error: Exception) -> None:
        self._roster.fail(CliqueError(f"cannot rejoin the clique: {error}"))

    def _open(self) -> None:
        self._mesh.open(_NEWCOMER, self, [])
        self._relay = _Relay(self._mesh, self._address)

    def _close(self) -> None:
        self._mesh.close(_NEWCOMER)
        self._relay.close()

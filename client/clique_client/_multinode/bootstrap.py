"""Ranks meet in a torch.distributed store, and learn which of them share a node."""

import contextlib
import dataclasses
import datetime
import errno
import functools
import hashlib
import json
import math
import os
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.job import shared_identity
from clique_client._bootstrap.launcher import Place, StoreAddress, listen
from clique_client._communicator import Communicator
from clique_client._core.errors import (
    CLOSED,
    AbortedError,
    CliqueError,
    CollectiveTimeoutError,
    DaemonError,
    MismatchError,
    PeerLostError,
    UnsupportedError,
)
from clique_client._core.threads import Task
from clique_client._engine import forming
from clique_client._engine.dispatcher import Dispatcher
from clique_client._multinode.address import own_address, resolve
from clique_client._multinode.backoff import absent, backoff
from clique_client._multinode.engine import MultinodeEngine
from clique_client._multinode.mesh import Mesh
from clique_client._multinode.rejoin import Address, Newcomer
from clique_client._multinode.topology import Member, Roster
from clique_kernels._host import awake_seconds
from clique_proto.layout import MAX_RANKS
from clique_proto.v1.clique_pb2 import JoinRequest

_GIVING_UP_SECONDS, _CONNECT_SECONDS = 0.5, 2.0
_RELEASE_SECONDS = 1.0  # for a port that a clique has just closed
_STORE_TIMEOUT = datetime.timedelta(seconds=30)  # for one request: none waits for a key
_UNANSWERED_SECONDS = 1.0  # before a newcomer asks its own daemon
_OWNER = "clique/owner"


def meet(store: Any, rank: int, size: int, timeout: float) -> Communicator:
    """Whoever can read the store belongs to the job."""
    rendezvous = _Rendezvous(Place(b"", rank, size), timeout)
    return rendezvous.run(rendezvous.in_store, store)


def init_at(at: StoreAddress, place: Place, timeout: float) -> Communicator:
    job = at.prefix if at.is_ours else f"{os.geteuid()}/{shared_identity(os.environ)}"
    rendezvous = _Rendezvous(place, timeout, f"{job}/{at.port}/{at.prefix}")
    if place.mode == JoinRequest.FORM:
        return rendezvous.run(rendezvous.at_address, at, _digest("owner", job))
    return rendezvous.run(rendezvous.rejoin, at)


class _Rendezvous:
    def __init__(self, place: Place, timeout: float, secret: str = "") -> None:
        self._place, self._timeout, self._secret = place, timeout, secret
        self._server: Any = None  # of the store, if this rank has it
        self._door: Address | None = None  # where newcomers will knock
        self._engine: MultinodeEngine | None = None
        self._asked = math.inf  # when it last turned to the store, while it needs one
        self._is_given_up = False

    def run(self, how: Callable[..., Communicator], *arguments: object) -> Communicator:
        """On a thread of its own, since torch's store heeds neither Ctrl-C nor the timeout."""

        def check_store() -> None:
            if awake_seconds() - self._asked > self._timeout + _CONNECT_SECONDS:
                raise absent([0], self._timeout, "the store does not answer")

        task = Task[Communicator]()
        try:
            return forming.sheltered(functools.partial(how, *arguments), check_store, task)
        except BaseException:
            self._is_given_up = True
            if self._engine:
                self._engine.close()
            task.wait(_GIVING_UP_SECONDS)
            raise

    def at_address(self, at: StoreAddress, owner: str) -> Communicator:
        """With a store that lasts only until the ranks have met, unless somebody else serves it."""
        try:
            if self._place.rank == 0:
                self._serve(at, owner)
            client = self._reach(at)
            if client.check([_OWNER]) and client.get(_OWNER).decode() != owner:
                raise MismatchError(f"the store at {at} belongs to another job or user")
            if not _may_be_shared(at) or client.check([_OWNER]):
                self._door = (client.host, at.port)
            return self.in_store(dist.PrefixStore(_digest("store", self._secret), client))
        except dist.DistError as error:
            text = f"the clique did not form: rank 0's store at {at} has gone ({error})"
            raise PeerLostError(text, [0]) from None
        finally:
            self._server = None

    def in_store(self, store: Any) -> Communicator:
        name, nodes = self._register(store)
        self._secret, server = self._secret or name, store
        store, size, most = dist.PrefixStore(name, store), len(nodes), max(Counter(nodes).values())
        if most > MAX_RANKS:
            raise ValueError(f"a node takes at most {MAX_RANKS} ranks, got {most}")
        if most == size:
            self._let_go_of(store)
            return self._on_one_node(JoinRequest.FORM)
        while isinstance(server, dist.PrefixStore):
            server = server.underlying_store
        with self._mesh(getattr(server, "host", None)) as mesh:
            store.set(f"address {self._place.rank}", mesh.address)
            self._await_all(store, "address")
            members = [Member(r, store.get(f"address {r}").decode(), nodes[r]) for r in range(size)]
            self._let_go_of(store)
            return self._form(mesh, Roster(_digest("clique", name), members, size, [], "init"))

    def rejoin(self, at: StoreAddress) -> Communicator:
        """A newcomer whose clique fails as it forms asks again, once the survivors regroup."""
        deadline = awake_seconds() + self._timeout
        patience = min(_UNANSWERED_SECONDS, self._timeout / 2)
        self._door = (resolve(at.host), at.port)
        while True:
            with self._mesh(at.host) as mesh:
                member = Member(self._place.rank, mesh.address, _this_node())
                newcomer = Newcomer(mesh, self._door, member, self._place.size)
                if roster := newcomer.wait(deadline - awake_seconds(), patience, self._check):
                    try:
                        return self._form(mesh, roster)
                    except (PeerLostError, CollectiveTimeoutError, AbortedError) as error:
                        if roster.members.index(member) in getattr(error, "ranks", ()):
                            raise
                        continue
            with contextlib.suppress(DaemonError):  # all its ranks may have had this daemon
                if self._place.size <= MAX_RANKS:
                    return self._on_one_node(JoinRequest.REJOIN)
            patience = math.inf

    def _check(self) -> None:
        if self._is_given_up:
            raise CliqueError(CLOSED)

    def _tries(self, seconds: float | None = None) -> Iterator[None]:
        for _ in backoff(seconds or self._timeout):
            self._check()
            self._asked = awake_seconds()
            yield

    def _on_one_node(self, mode: "JoinRequest.Mode") -> Communicator:
        name = _digest("node", self._secret).encode()
        place = dataclasses.replace(self._place, name=name, mode=mode)
        return forming.join_clique(Dispatcher, Communicator, place, self._timeout, self._check)

    def _form(self, mesh: Mesh, roster: Roster) -> Communicator:
        self._engine = engine = MultinodeEngine(mesh, roster, self._timeout, self._door, None)
        try:
            self._check()
            engine.start()
            return Communicator(engine)
        except BaseException:
            engine.close()
            raise

    @contextlib.contextmanager
    def _mesh(self, rendezvous_host: str | None) -> Iterator[Mesh]:
        mesh = Mesh(own_address(rendezvous_host), self._secret)
        try:
            yield mesh
        finally:
            mesh.post(mesh.close, "")

    def _await_all(self, store: Any, key: str) -> None:
        keys = [f"{key} {rank}" for rank in range(self._place.size)]
        if not any(store.check(keys) for _ in self._tries()):
            raise absent(
                [r for r, each in enumerate(keys) if not store.check([each])], self._timeout
            )

    def _let_go_of(self, store: Any) -> None:
        """The server closes before any rank is through, so that no next init reaches it."""
        store.set(f"done {self._place.rank}", "")
        if self._server:
            self._await_all(store, "done")
        self._server, self._asked = None, math.inf

    def _serve(self, at: StoreAddress, owner: str) -> None:
        for _ in self._tries(_RELEASE_SECONDS):
            try:
                listener = listen(resolve(at.host), at.port)
            except OSError as error:
                if (is_taken := error.errno == errno.EADDRINUSE) and _may_be_shared(at):
                    return
                cause = f"{error}{'; give this job a port of its own' * is_taken}"
                continue
            host, options = listener.getsockname()[0], {"wait_for_workers": False}
            self._server = dist.TCPStore(
                host,
                at.port,
                None,
                True,
                _STORE_TIMEOUT,
                master_listen_fd=listener.detach(),
                **options,
            )
            self._server.set(_OWNER, owner)
            return
        raise UnsupportedError(f"rank 0 cannot listen at {at}: {cause}")

    def _reach(self, at: StoreAddress) -> Any:
        """Waits for the store, which torch's client would do noisily."""
        cause, patience = "", datetime.timedelta(seconds=_CONNECT_SECONDS)
        for _ in self._tries():
            try:
                host = resolve(at.host)
                with socket.create_connection((host, at.port), _CONNECT_SECONDS) as probe:
                    if probe.getsockname() == probe.getpeername():  # TCP can connect to itself
                        continue
                client = dist.TCPStore(host, at.port, timeout=patience)
                client.set_timeout(_STORE_TIMEOUT)
                return client
            except (OSError, dist.DistError) as error:
                cause = str(error)
        raise absent([0], self._timeout, f"nothing answers at {at} ({cause})")

    def _register(self, store: Any) -> tuple[str, list[str]]:
        """A name that no other clique has, and each rank's node.

        The store may hold the keys of an earlier group of the same name, or of the job before its
        restart. So rank 0 opens a round under a random name, and another rank believes a round's
        table only if its own random token is in it.
        """
        rank, size = self._place.rank, self._place.size
        own = {"token": secrets.token_hex(8), "node": _this_node(), "size": size}
        name = ""
        if rank == 0:
            store.set("round", f"clique-{secrets.token_hex(16)}")
        for _ in self._tries():
            if not store.check(["round"]):
                continue
            if (latest := store.get("round").decode()) != name:
                name = latest
                store.set(f"{name}/{rank}", json.dumps(own))
            keys = [f"{name}/{peer}" for peer in range(size)]
            if rank == 0 and store.check(keys):
                store.set(f"{name}/table", json.dumps([json.loads(store.get(key)) for key in keys]))
            if store.check([f"{name}/table"]) and own in (
                table := json.loads(store.get(f"{name}/table"))
            ):
                for peer, entry in enumerate(table):
                    if entry["size"] != len(table):
                        raise MismatchError(
                            f"rank 0 gave size {len(table)}, but rank {peer} gave {entry['size']}"
                        )
                return name, [entry["node"] for entry in table]
        is_open = name and not store.check([f"{name}/table"])
        missing = [peer for peer in range(size) if not store.check([f"{name}/{peer}"])]
        raise absent(missing if is_open and missing else [0], self._timeout)


def _may_be_shared(at: StoreAddress) -> bool:
    """Whether torchrun's store may have the port, or that of this job's own process group."""
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return not at.is_ours and (is_torchruns or dist.is_initialized())


def _digest(purpose: str, secret: str) -> str:
    """A name that does not give the secret away."""
    text = f"{purpose}/{secret}".encode(errors="surrogatepass")
    return f"clique-{hashlib.sha256(text).hexdigest()[:32]}"


def _this_node() -> str:
    """The same for ranks that reach one daemon as one user, from whichever containers."""
    daemon = Daemon.find()
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        machine = socket.gethostname()
    try:
        if daemon.private:
            os.makedirs(daemon.directory, 0o700, exist_ok=True)
        found = os.stat(daemon.directory)
    except OSError:  # joining will say what is wrong
        return f"{machine} {daemon.directory}"
    return f"{machine} {found.st_dev} {found.st_ino} {os.geteuid()}"

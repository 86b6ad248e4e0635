"""Users are separate, and one's bad input or excess harms nobody else."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

import clique_client as clique
import node_tools as node
from clique_client._bootstrap.connection import Descriptor
from clique_proto import layout, linux
from clique_proto import lease as wire
from clique_proto.v1 import lease_pb2 as messages
from clique_proto.v1.clique_pb2 import ShrinkRequest
from clique_proto.v1.clique_pb2_grpc import CliqueStub
from clique_proto.v1.lease_pb2 import LeaseReply, LeaseRequest
from clique_proto.v1.status_pb2 import StatusRequest
from harness import Ranks, caught, eventually, holdings

OWNER, OTHER = 61001, 61002
CONNECTIONS = 12


@pytest.fixture(scope="module")
def daemon():
    with node.own_daemon("--max-cliques", "3", "--max-connections", f"{CONNECTIONS}") as process:
        yield process


class User:
    """A process of another user's, which runs functions and keeps what they give to `stack`."""

    def __init__(self, ranks, uid):
        def set_up(_):
            node.become(uid)
            node.stack = ExitStack()

        self._ranks = ranks
        self(set_up)

    def __call__(self, function):
        self._ranks.start_raw(lambda _: function(getattr(node, "stack", None)))
        return self._ranks.results()[0]


@pytest.fixture
def users(daemon):
    with Ranks(1) as first, Ranks(1) as second:
        yield User(first, OWNER), User(second, OTHER)


def directory():
    return os.environ["CLIQUE_DIR"]


@node.needs_root
def test_another_user_cannot_join_or_list_a_clique_and_root_sees_all(users):
    owner, other = users

    def start_joining(stack):
        lease, channel = (stack.enter_context(new()) for new in (node.new_lease, node.new_channel))
        node.joining = CliqueStub(channel).Join.future(node.join_request(lease, b"job", 2))
        return list(eventually(node.cliques))

    assert owner(start_joining) == ["job"]
    assert other(lambda _: node.cliques()) == {}
    error = other(lambda _: caught(clique.init, "job", rank=1, size=2, timeout=0.05))
    assert (type(error), error.ranks) == (clique.CollectiveTimeoutError, [0])
    status = node.cliques()["job"]
    assert (status["uid"], status["state"]) == (OWNER, "forming")


@node.needs_root
def test_another_user_cannot_map_or_fail_a_clique(daemon, users):
    owner, other = users

    def form(stack):
        node.comm = stack.enter_context(clique.init("mine", rank=0, size=1))
        return stack.enter_context(node.new_lease()).offer(Descriptor(linux.memfd_create("owned")))

    handle = owner(form)
    clique_id = int(node.cliques()["mine"]["id"], 16)

    def try_the_same_numbers(_):
        with node.new_lease() as lease, node.new_channel() as channel:
            errors = [caught(lease.attach), caught(lease.fetch, handle, 0, lambda: None)]
            assert [type(error) for error in errors] == [clique.DaemonError] * 2
            stub, unknown = CliqueStub(channel), grpc.StatusCode.UNAUTHENTICATED
            assert stub.Status.future(StatusRequest()).code() == unknown
        with node.connect(directory()) as sock:
            token = ask(sock, HELLO).token
            shrink = ShrinkRequest(token=token, old_token=token)
            assert "in no clique" in ask(sock, LeaseRequest(token=token, shrink=shrink)).error
            resume = messages.Resume(clique=clique_id, name=b"mine", processes=[1])
            os.ftruncate(block := linux.memfd_create("own"), layout.block_bytes(1))
            ask(sock, LeaseRequest(token=token, resume=resume), [block])
            wire.send(sock, LeaseRequest(token=token, attach=messages.Attach()).SerializeToString())
            return os.path.sameopenfile(wire.receive(sock)[1][0], block)

    assert other(try_the_same_numbers)
    for path in (f"{daemon.directory}/inner", f"/proc/{daemon.pid}/fd"):
        assert subprocess.run(["ls", path], user=OTHER, capture_output=True).returncode
    assert owner(lambda _: node.comm.all_reduce(bytearray(b"yes"))) == b"yes"
    eventually(
        lambda: [(c["uid"], c["state"]) for c in node.cliques().values()] == [(OWNER, "running")]
    )


@node.needs_root
def test_another_user_cannot_take_a_vacant_place(users):
    owner, other = users

    def lose_rank_1(stack):
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(lambda r: clique.init("ours", rank=r, size=2), range(2))
        second.close()
        node.comm = stack.enter_context(first.shrink())

    owner(lose_rank_1)
    error = other(lambda _: caught(clique.init, "ours", rank=1, size=2, timeout=0.1, rejoin=True))
    assert isinstance(error, clique.DaemonError) and "this user has no running" in str(error)
    assert owner(lambda _: node.comm.grow() is node.comm)


@node.needs_root
def test_events_reach_their_user_and_root_only(users):
    owner, other = users

    def subscribe(stack):
        node.feed = stack.enter_context(node.following())
        node.plain = stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
        for topic in ("", "uid/", f"uid/{OWNER}/", "00" * 16):
            node.plain.subscribe(topic)
        node.plain.connect(f"ipc://{directory()}/{wire.EVENTS_SOCKET}")
        # Granted after those above, so that they have all been seen.
        node.plain.subscribe(stack.enter_context(node.new_lease()).token.hex())
        node.plain.recv_multipart()

    def uids_up_to(name):
        return lambda _: {event["uid"] for event in node.until(node.feed, "closed", name)}

    with node.following() as feed:
        owner(subscribe), other(subscribe)
        for user, name in [(owner, "first"), (other, "second"), (owner, "third")]:
            user(lambda _, name=name: clique.init(name, rank=0, size=1).close())
        assert {event["uid"] for event in node.until(feed, "closed", "third")} >= {OWNER, OTHER}
    assert owner(uids_up_to("third")) == {OWNER}
    assert other(uids_up_to("second")) == {OTHER}
    assert other(lambda _: node.plain.recv_multipart()[0]).startswith(b"uid/%d/" % OTHER)


@node.needs_root
def test_user_at_the_limits_is_refused_at_once_and_others_are_served(users):
    owner, other = users

    def take_all(stack):
        for _ in range(3):
            stack.enter_context(clique.init(rank=0, size=1))
        errors = [caught(clique.init, rank=0, size=1)]
        for name in (wire.LEASE_SOCKET, wire.GRPC_SOCKET, wire.EVENTS_SOCKET):
            for _ in range(CONNECTIONS + 1):  # they stay idle
                last = stack.enter_context(node.connect(directory(), name))
            while last.recv(1000):
                pass
        for _ in range(CONNECTIONS - 3):
            stack.enter_context(node.new_lease())
        return [*errors, caught(clique.init, rank=0, size=1)]

    def served(_):
        with node.following() as feed:
            return node.serves() and next(feed)["kind"] == "formed"

    cliques, leases = map(str, owner(take_all))
    assert "at most 3 cliques (cliqued --max-cliques)" in cliques
    assert f"at most {CONNECTIONS} leases (cliqued --max-connections)" in leases
    assert other(served)
    owner(lambda stack: stack.close())
    eventually(lambda: not node.cliques())
    assert owner(served)


def test_long_names_and_messages_are_refused(daemon):
    with node.new_lease() as lease:
        for length, code in [
            (wire.MAX_NAME + 1, grpc.StatusCode.INVALID_ARGUMENT),
            (wire.MAX_PACKET + 1, grpc.StatusCode.RESOURCE_EXHAUSTED),
        ]:
            with pytest.raises(grpc.RpcError) as refused:
                node.join(lease, b"x" * length)
            assert refused.value.code() == code
        assert node.join(lease, b"x" * wire.MAX_NAME).HasField("formed")


@pytest.mark.parametrize("name", [wire.GRPC_SOCKET, wire.EVENTS_SOCKET])
def test_noise_on_a_stream_socket_ends_only_that_connection(daemon, name):
    with node.connect(daemon.directory, name) as sock, suppress(ConnectionError):
        sock.sendall(bytes(range(256)) * 64)
        while sock.recv(1000):
            pass
    with node.following() as feed:
        assert node.serves() and next(feed)


def ask(sock, request, fds=()):
    wire.send(sock, request if isinstance(request, bytes) else request.SerializeToString(), fds)
    packet, received = wire.receive(sock)
    wire.close_all(received)
    return LeaseReply.FromString(packet)


HELLO = LeaseRequest(
    hello=messages.Hello(protocol_version=wire.PROTOCOL_VERSION, layout_version=layout.VERSION)
)
ATTACH = LeaseRequest(attach=messages.Attach())
RESUME = LeaseRequest(resume=messages.Resume(name=b"fuzz", processes=range(2)))
few = st.integers(0, 2)
resumes = st.builds(
    messages.Resume,
    clique=few,
    name=st.binary(max_size=4) | st.just(b"x" * 2000),
    rank=few | st.just(2**32 - 1),
    processes=st.sampled_from([2, 2, 2, 0, 1, 65]).map(range),
    vacant=few | st.sampled_from([2**63, 2**64 - 1]),
)
well_formed = st.one_of(
    st.just(HELLO),
    st.builds(LeaseRequest, resume=resumes),
    st.just(RESUME),
    st.just(ATTACH),
    st.builds(LeaseRequest, shrink=st.builds(ShrinkRequest, grow=st.booleans())),
    st.just(LeaseRequest(expire=messages.Expire())),
    st.just(LeaseRequest(goodbye=messages.Goodbye())),
    st.builds(LeaseRequest, put_handle=st.builds(messages.PutHandle, handle=few)),
    st.builds(LeaseRequest, get_handle=st.builds(messages.GetHandle, handle=few)),
    st.builds(LeaseRequest, drop_handle=st.builds(messages.DropHandle, handle=few)),
).map(lambda request: request.SerializeToString())


@st.composite
def packets(draw):
    packet = draw(well_formed)
    if draw(st.integers(0, 3)):
        return packet
    start, noise = draw(st.integers(0, len(packet))), draw(st.binary(max_size=12))
    return draw(
        st.sampled_from([packet[:start] + noise + packet[start + 1 :], noise, packet * 5000])
    )[:20000]


def test_fuzzed_lease_requests_harm_nobody_and_leak_nothing():
    with node.own_daemon() as daemon, ExitStack() as stack:
        bystander = stack.enter_context(clique.init("bystander", rank=0, size=1))
        block = linux.memfd_create("fuzz")
        os.ftruncate(block, layout.block_bytes(2))
        kinds = [block, os.open(f"/proc/self/fd/{block}", os.O_WRONLY), linux.memfd_create("fuzz")]
        kinds += [os.open("/", os.O_PATH), os.open(os.devnull, os.O_RDWR), *os.pipe()]
        kinds += [socket.socket(socket.AF_UNIX).detach(), linux.pidfd_open(os.getpid())]
        stack.callback(wire.close_all, kinds)
        fds = st.just([block]) | st.lists(st.sampled_from(kinds), max_size=2) | st.just(kinds * 9)
        fds = st.just([]) | fds
        before, accepted = holdings(daemon.pid), set()

        @settings(max_examples=200)
        @given(st.integers(0, 2), st.lists(st.tuples(packets(), fds), min_size=1, max_size=6))
        def fuzz(stage, requests):
            with node.connect(daemon.directory) as sock, suppress(ConnectionError):
                prefix = b""  # fields add up, so this gives a packet the last lease's token
                for packet, attached in [(HELLO, []), (RESUME, [block])][:stage] + requests:
                    fuzzed = isinstance(packet, bytes)
                    packet = prefix + (packet if fuzzed else packet.SerializeToString())
                    if (reply := ask(sock, packet, attached)).token:
                        prefix = LeaseRequest(token=reply.token).SerializeToString()
                    if fuzzed and not reply.error:
                        accepted.add(LeaseRequest.FromString(packet).WhichOneof("request"))

        fuzz()
        assert accepted >= {"hello", "attach", "put_handle", "get_handle", "drop_handle", "goodbye"}
        eventually(lambda: list(node.cliques()) == ["bystander"])
        eventually(lambda: len(holdings(daemon.pid)) <= len(before))
        assert bystander.all_reduce(bytearray(b"yes")) == b"yes" and node.serves()

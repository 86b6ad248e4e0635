"""What the daemon reads from control blocks, sound or scribbled over, without sockets."""

import contextlib
import ctypes
import io
import json
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from clique_client._cli import status_view
from clique_daemon._state.model import RefusedError
from clique_daemon._state.watch import Watch
from clique_proto import layout
from clique_proto.layout import Collective, DType, Failure, Gate, Op, Signature, Slot, State
from clique_proto.lease import printable
from clique_proto.v1.clique_pb2 import NotFormed
from clique_proto.v1.status_pb2 import StatusReply
from rules import Node, fail, write_rank

SECOND = 10**9


class Watched(Node):
    """Its clock moves only in `wait`, and a stall takes 30 s."""

    def __init__(self, **limits):
        super().__init__(**limits)
        self.now = 1000 * SECOND
        self.watch = Watch(self.registry, 30, lambda: self.now)

    def wait(self, seconds):
        """Makes a round before and after, and returns what they told."""
        self.events.clear()
        self.watch.make_round()
        self.now += seconds * SECOND
        self.watch.make_round()
        return [(event.kind, list(event.ranks)) for event in self.events]

    def status(self, uid=0):
        return status_view.as_dict(self.reply(uid))["cliques"]

    def reply(self, uid=0):
        return StatusReply(cliques=self.watch.statuses(uid))

    def table(self):
        console = Console(file=io.StringIO(), width=400)
        console.print(status_view.render(self.reply()))
        return console.file.getvalue()


@pytest.fixture
def node():
    with Watched() as node:
        yield node


def at_step(step):
    call = Signature(
        call=step, count=8, collective=Collective.ALL_REDUCE, dtype=DType.FLOAT32, op=Op.SUM
    )
    return (Slot * 2)(Slot(step=step, signature=call))


def test_stall_is_told_once_and_so_is_its_end(node):
    leases = node.form(3)
    for lease in leases[::2]:
        write_rank(lease, slots=at_step(5), waiting_since_ns=node.now)
    write_rank(leases[1], slots=at_step(4))
    assert node.wait(29) == []
    assert node.status()[0]["summary"] == "waiting 29.0 s for rank 1"
    assert node.wait(2) == [("stalled", [1])]
    assert node.wait(100) == []
    marked = [line.split()[0] for line in node.table().splitlines() if "<-" in line]
    assert marked == ["1"] and "#5 all_reduce(8 x float32, sum)" in node.table()
    for lease in leases:
        write_rank(lease, slots=at_step(5), waiting_since_ns=0)
    assert node.wait(1) == [("moving", [])]


@pytest.mark.parametrize(
    ("waits", "culprits"),
    [({0: 1, 1: 2}, [2]), ({0: 1, 1: 0}, [0, 1])],
    ids=["chain", "deadlock"],
)
def test_culprit_is_at_the_end_of_the_chain_of_waits(node, waits, culprits):
    leases = node.form(3)
    for rank, peer in waits.items():
        write_rank(leases[rank], waiting_for=1 + peer, waiting_since_ns=node.now)
    assert node.wait(30) == [("stalled", culprits)]


@pytest.mark.parametrize(
    ("words", "wait"),
    [
        ({"arrive": Gate(passed=7)}, "gpu"),
        ({"p2p_wait": 1 << 30 | 1}, "gpu_transfer"),
    ],
    ids=["collective", "transfer"],
)
def test_stream_at_a_gate_is_timed_from_when_it_was_first_seen(node, words, wait):
    first, _ = node.form(2)
    write_rank(first, **words)
    assert node.wait(30) == [("stalled", [1])]
    waiter = node.status()[0]["ranks"][0]
    assert (waiter["wait"], waiter["waiting_for"], waiter["waiting_seconds"]) == (wait, [1], 30)


def test_replays_that_move_on_are_no_stall(node):
    first, _ = node.form(2)
    write_rank(first, arrive=Gate(passed=7))
    for round in range(4):
        os.pwrite(first.clique.control.fd, bytes([round]), layout.Header.rounds.offset)
        assert node.wait(20) == []


def test_kernel_is_spinning_only_while_its_count_moves(node):
    first, _ = node.form(2)
    write_rank(first, stuck=9, spun_ms=40_000)
    assert node.wait(1) == [] and not node.status()[0]["culprits"]
    write_rank(first, spun_ms=41_000)
    assert node.wait(0) == [("stalled", [1])]
    assert node.status()[0]["summary"] == "waiting 41.0 s for rank 1"
    assert node.wait(1) == [("moving", [])]


def test_every_clique_gets_its_turn(node):
    for number in range(300):
        first, _ = node.form(2, name=b"%d" % number)
    write_rank(first, waiting_for=2, waiting_since_ns=node.now - 30 * SECOND)
    assert node.wait(0) == [("stalled", [1])]


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        (Failure.LOST, "rank_lost"),
        (Failure.TIMEOUT, "timeout"),
        (Failure.MISMATCH, "mismatch"),
        (Failure.ABORTED, "aborted"),
    ],
)
def test_failure_is_told_once_even_if_its_ranks_leave_at_once(node, failure, kind):
    leases = node.form(2)
    fail(leases[0], failure, [1])
    for lease in leases:
        write_rank(lease, state=State.LEFT)
        node.end(lease)
    told = [(event.kind, event.ranks) for event in node.events]
    assert told == [("formed", ()), (kind, (1,)), ("closed", ())]


def test_rank_that_died_while_no_daemon_was_there_is_told(node):
    with Node() as earlier:
        survivor, victim = earlier.form(2)
        write_rank(victim, life=1 << 30)  # as the kernel marks it
        node.take_back(survivor)
        assert node.wait(1) == [("rank_lost", [1])]
    assert [rank["state"] for rank in node.status()[0]["ranks"]][1] == "dead"


def test_forming_clique_names_its_absent_ranks(node):
    node.join(1, 3)
    (status,) = node.status()
    assert (status["state"], status["culprits"]) == ("forming", [0, 2])


def test_limit_on_cliques_is_for_each_user_and_counts_those_forming():
    with Node(cliques=2) as node:
        (only,) = node.form(1, name=b"running")
        node.join(0, 2, name=b"forming"), node.join(0, 1, name=b"too many")
        assert node.refusals() == [(NotFormed.NO_RESOURCES, [])]
        assert "at most 2 cliques" in node.answers[0].not_formed.message
        assert node.join(1, 2, name=b"forming").clique
        assert node.join(0, 1, uid=2).clique
        node.end(only)
        assert node.join(0, 1).clique


def test_block_that_cannot_be_read_is_not_taken_back(node):
    (only,) = node.form(1)
    with open(f"/proc/self/fd/{only.clique.control.fd}", "ab") as file:
        with pytest.raises(RefusedError):
            node.resume(node.lease(), 0, 1, file.fileno())
        assert len(node.status()) == 1


@given(st.binary(max_size=40) | st.text("ax\\\n\x1b\x9b\u202eé").map(str.encode))
def test_escaped_name_is_printable_and_stands_for_one_name(name):
    text = printable(name)
    assert text.isprintable()
    assert "\\" in text or text.encode() == name
    assert printable(text.encode()) != text or "\\" not in text


def test_name_stays_text_in_tables_and_events(node):
    node.form(1, name=b"[red]:smile:[/]\x1b[2J\n\xe2\x80\xae%s")
    escaped = r"[red]:smile:[/]\x1b[2J\n\u202e%s"
    assert f"'{escaped}'" in node.table()
    assert node.events[0].name == escaped


def words_of(kind, start):
    """The offsets of the fields that mean something, and of one element of long arrays."""
    if issubclass(kind, ctypes.Structure):
        for name, inner in kind._fields_:
            if not name.startswith(("pad", "unused", "exports", "data")):
                yield from words_of(inner, start + getattr(kind, name).offset)
    elif issubclass(kind, ctypes.Array):
        for index in range(min(kind._length_, 2)):
            yield from words_of(kind._type_, start + index * ctypes.sizeof(kind._type_))
    else:
        yield start, ctypes.sizeof(kind)


WORDS = [*words_of(layout.Header, 0)]
for _rank in range(3):
    WORDS += words_of(layout.RankBlock, layout.rank_offset(_rank))


def scribble(fd, chance, share):
    """Small numbers are valid codes, and so get further than random bytes do."""
    for offset, nbytes in WORDS:
        if chance.random() < share:
            value = chance.choice([0, 1, 2, 3, 4, 64, 65, -1, chance.getrandbits(64)])
            os.pwrite(fd, (value % (1 << 8 * nbytes)).to_bytes(nbytes, "little"), offset)


@settings(max_examples=100)
@given(
    seed=st.integers(0),
    share=st.sampled_from([0.02, 0.2, 0.9]),
    length=st.none() | st.integers(0, 2 * layout.block_bytes(3)),
    noise=st.booleans(),
)
def test_scribbled_or_truncated_block_harms_only_its_clique(seed, share, length, noise):
    chance = random.Random(seed)
    with Watched() as node:
        leases, _ = node.form(3), node.form(2, uid=2)
        fd = leases[0].clique.control.fd
        if noise:
            os.pwrite(fd, chance.randbytes(layout.block_bytes(3)), 0)
        for lease in leases:
            scribble(fd, chance, share)
            if length is not None:
                os.ftruncate(fd, length)
            node.watch.make_round()
            node.now += 40 * SECOND
            assert json.dumps(node.status()).isprintable()
            with contextlib.suppress(RefusedError):
                node.shrink(lease)
        assert node.table().replace("\n", "").isprintable()
        for lease in leases:
            node.end(lease)
        assert all(event.message.isprintable() for event in node.events)
        assert [event.kind for event in node.events if event.uid == 2] == ["formed"]
        assert [clique["state"] for clique in node.status(2)] == ["running"]

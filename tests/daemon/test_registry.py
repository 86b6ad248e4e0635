"""The daemon's rules, without sockets."""

import os
import time

import pytest

from clique_daemon._state.handles import HandleCache
from clique_daemon._state.model import RefusedError
from clique_proto import layout
from clique_proto.layout import Failure, Header, RankBlock, State
from clique_proto.v1.clique_pb2 import NotFormed
from rules import Node, read


@pytest.fixture
def node():
    with Node() as node:
        yield node


def test_clique_forms_when_the_last_rank_joins(node):
    node.join(2, 3), node.join(0, 3)
    assert not node.answers
    last = node.join(1, 3)
    assert [list(answer.formed.processes) for answer in node.answers] == [[10, 11, 12]] * 3
    assert (read(last, Header).version, read(last, Header).size) == (layout.VERSION, 3)
    assert os.fstat(last.clique.control.fd).st_nlink == 0


def test_users_and_names_are_kept_apart(node):
    node.join(0, 2), node.join(1, 2, uid=2), node.join(1, 2, name=b"other")
    assert not node.answers


@pytest.mark.parametrize(
    ("fail", "refusals"),
    [
        (lambda node, first: node.registry.time_out(first), [(NotFormed.TIMEOUT, [0, 3])] * 2),
        (lambda node, first: node.end(first), [(NotFormed.LOST, [1])] * 2),
        (lambda node, first: node.join(2, 4), [(NotFormed.MISMATCH, [])] * 3),
        (lambda node, first: node.join(0, 5), [(NotFormed.MISMATCH, [])] * 3),
    ],
    ids=["timeout", "death", "duplicate", "size"],
)
def test_failed_join_answers_everybody_once_and_frees_the_name(node, fail, refusals):
    first, second = node.join(1, 4), node.join(2, 4)
    fail(node, first)
    node.registry.time_out(second), node.registry.give_up(second)
    assert node.refusals() == refusals
    assert node.join(0, 1).clique


def test_bad_join_changes_nothing(node):
    waiting, member = node.join(0, 2), node.join(0, 1, name=b"other")
    for arguments in [
        {"rank": 2},
        {"size": 65},
        {"name": b"x" * 1025},
        {"timeout": float("nan")},
        {"lease": waiting},
        {"lease": member},
    ]:
        with pytest.raises(RefusedError):
            node.join(**{"rank": 1, "size": 2, **arguments})
    assert node.join(1, 2).clique is waiting.clique is not None


def test_death_fails_the_clique_and_opens_its_gates_but_leaving_does_not(node):
    leases = [node.join(rank, 4) for rank in range(4)]
    fd, witness = leases[0].clique.control.fd, leases[3]
    state = layout.rank_offset(0) + RankBlock.state.offset
    os.pwrite(fd, bytes(RankBlock(state=State.CLOSING))[RankBlock.state.offset :][:4], state)
    node.end(leases[0])
    assert not read(witness, Header).halt

    node.end(leases[2]), node.end(leases[1])
    header = read(witness, Header)
    assert header.halt
    assert (header.daemon_report.kind, header.daemon_report.ranks) == (Failure.LOST, 1 << 2)
    ranks = [read(witness, RankBlock, layout.rank_offset(rank)) for rank in range(4)]
    assert [rank.state for rank in ranks] == [State.LEFT, State.DEAD, State.DEAD, State.ACTIVE]


def test_truncated_control_block_does_not_harm_the_daemon(node):
    leases = [node.join(rank, 2) for rank in range(2)]
    os.ftruncate(leases[0].clique.control.fd, 0)
    node.end(leases[0]), node.end(leases[1])
    assert not node.registry.users


def test_resume_takes_back_only_free_places_of_the_same_block(node):
    ours, another = (node.join(0, 1, name=name).clique.control.fd for name in (b"a", b"b"))
    for fd in (ours, another):
        os.ftruncate(fd, layout.block_bytes(2))
    first, second = node.lease(), node.lease()
    with open(os.devnull) as null, pytest.raises(RefusedError):
        node.resume(first, 0, 2, null.fileno())
    node.resume(first, 0, 2, ours)
    for rank, size, fd in [(0, 2, ours), (1, 2, another), (2, 3, ours)]:
        with pytest.raises(RefusedError):
            node.resume(second, rank, size, fd)
    node.resume(second, 1, 2, ours)
    node.end(first)
    assert read(second, Header).daemon_report.ranks == 1


@pytest.mark.parametrize("first", ["join", "resume"])
def test_rank_that_a_dying_daemon_did_not_tell_of_its_clique_takes_its_place(node, first):
    told, _ = node.join(0, 2), node.join(1, 2)
    with Node() as later:
        if first == "resume":
            later.take_back(told)
        untold = later.join(1, 2, again=True)
        if first == "join":
            later.take_back(told)
        assert [answer.formed.clique for answer in later.answers] == [told.clique.id]
        assert untold.clique.members[1] is untold and not untold.user.forming


def test_idle_time_starts_when_the_last_lease_ends(node):
    lease = node.lease()
    assert node.registry.idle_seconds() == 0
    ended = time.monotonic()
    node.end(lease)
    assert 0 < node.registry.idle_seconds() < time.monotonic() - ended


def test_handle_cache_closes_each_descriptor_once_least_recently_used_first():
    cache, pipes = HandleCache(capacity=4), []
    for handle in range(40):
        reading, writing = os.pipe2(os.O_NONBLOCK)
        pipes.append(open(reading, "rb", buffering=0))  # noqa: SIM115
        cache.put(handle, handle % 2, writing)
        assert cache.get(0) is not None

    def still_open():
        return [handle for handle, pipe in enumerate(pipes) if pipe.read(1) is None]

    assert still_open() == [0, 37, 38, 39]
    cache.drop(37, owner=0)
    cache.drop_all(owner=0)
    assert (still_open(), len(cache), cache.get(38)) == ([37, 39], 2, None)
    cache.drop_all(owner=1)
    assert still_open() == []
    for pipe in pipes:
        pipe.close()

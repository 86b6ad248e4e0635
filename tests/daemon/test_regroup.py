"""Who goes on after a failure: the rules without sockets, then through a real daemon."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import clique_client as clique
import harness
from clique_client._bootstrap.join import join, regroup
from clique_client._bootstrap.launcher import Place
from clique_daemon._state.model import RefusedError
from clique_proto.layout import Failure, Header, State
from clique_proto.lease import places_of
from clique_proto.v1.clique_pb2 import NotFormed
from rules import Node, fail, read, write_rank


@pytest.fixture
def node():
    with Node() as node:
        yield node


def survivors(node):
    return [list(places_of(len(a.formed.processes), a.formed.vacant)) for a in node.answers]


def aborted(node, size):
    old = node.form(size)
    fail(old[0], Failure.ABORTED, [0])
    return old


def test_survivors_keep_their_order_and_are_recorded(node):
    old = node.form(4)
    node.end(old[1])
    new = [node.shrink(old[rank]) for rank in (3, 0)]
    assert not node.answers
    new.append(node.shrink(old[2]))
    assert survivors(node) == [[0, 2, 3]] * 3
    assert list(node.answers[0].formed.processes) == [10, 12, 13]
    assert [lease.rank for lease in new] == [2, 0, 1]
    assert read(old[0], Header).survivors == 0b1101
    assert not read(new[0], Header).halt


@pytest.mark.parametrize("how", ["lease ends", "closing", "marked by the kernel"])
@pytest.mark.parametrize("had_come", [False, True])
def test_rank_that_goes_meanwhile_drops_out(node, how, had_come):
    old = aborted(node, 3)
    waiting = node.shrink(old[0])
    node.shrink(old[1] if had_come else old[2])
    if how == "lease ends":
        node.end(old[1])
    else:
        write_rank(old[1], **{"state": State.CLOSING} if how == "closing" else {"life": 1 << 30})
        node.registry.review(waiting)
    if had_come:
        node.shrink(old[2])
    assert survivors(node) == [[]] * had_come + [[0, 2]] * 2


def test_culprit_of_a_timeout_is_left_out_even_if_it_comes_first(node):
    old = node.form(3)
    fail(old[2], Failure.TIMEOUT, [1])
    node.shrink(old[1])
    assert node.refusals() == [(NotFormed.TIMEOUT, [1])]
    node.shrink(old[0]), node.shrink(old[2])
    assert survivors(node)[1:] == [[0, 2]] * 2


def test_late_rank_never_forms_a_second_clique_even_with_a_later_daemon(node):
    old = aborted(node, 2)
    node.registry.time_out(node.shrink(old[0]))
    assert survivors(node) == [[0]]
    node.end(old[0])
    with Node() as later:
        for daemon, lease in [(node, old[1]), (later, later.take_back(old[1]))]:
            assert not daemon.shrink(lease).clique
            assert daemon.refusals()[-1] == (NotFormed.TIMEOUT, [1])


def test_rank_that_gives_up_is_waited_for_and_may_ask_again(node):
    old = aborted(node, 2)
    node.end(node.shrink(old[0]))
    node.shrink(old[1])
    assert survivors(node) == [[]]
    node.shrink(old[0])
    assert survivors(node)[1:] == [[0, 1]] * 2


@pytest.mark.parametrize("other", ["was told", "asks again", "died", "stays away"])
def test_daemon_that_dies_while_it_answers_leaves_one_successor(node, other):
    old = aborted(node, 2)
    told, _ = node.shrink(old[0]), node.shrink(old[1])
    with Node() as later:
        back = [later.take_back(lease) for lease in old]
        untold = later.shrink(back[1])
        assert not later.answers
        if other == "was told":
            assert later.take_back(told).clique.id == told.clique.id
            later.registry.review(untold)
            assert (survivors(later), sorted(untold.clique.members)) == ([[0, 1]], [0, 1])
        elif other == "asks again":
            later.shrink(back[0])
            assert survivors(later) == [[0, 1]] * 2
        elif other == "died":
            later.end(back[0])
            assert survivors(later) == [[1]]
        else:
            later.registry.time_out(untold)
            assert later.refusals() == [(NotFormed.TIMEOUT, [0])]


def test_sound_clique_another_user_and_a_second_request_are_refused(node):
    sound, old = node.form(1), aborted(node, 2)
    node.shrink(old[0])
    for lease, uid in [(sound[0], 1), (old[1], 2), (old[0], 1), (node.lease(), 1)]:
        with pytest.raises(RefusedError):
            node.shrink(lease, uid)
    assert not node.answers


def kept(stack, membership):
    stack.callback(membership.lease.close)
    return membership


def failed_memberships(stack, size, lost):
    name = clique.unique_id().encode()
    with ThreadPoolExecutor(size) as pool:
        old = list(pool.map(lambda r: kept(stack, join(Place(name, r, size), 30)), range(size)))
    old.pop(lost).lease.close()
    harness.eventually(lambda: Header.from_buffer_copy(old[0].control).halt)
    return old


def test_regrouping_outlasts_the_daemon(tmp_path, monkeypatch):
    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path))
    with ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        with harness.daemon(tmp_path) as first:
            old = failed_memberships(stack, 3, lost=0)
            early = pool.submit(regroup, old[1], 60)
            first.kill()
        with harness.daemon(tmp_path):
            new = [regroup(old[0], 60), early.result()]
            assert [membership.place.rank for membership in new] == [0, 1]
            assert len({kept(stack, membership).clique for membership in new}) == 1


def test_interrupted_rank_is_left_out_and_told_so():
    with ExitStack() as stack:
        old = failed_memberships(stack, 3, lost=1)
        main = threading.main_thread().ident
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.pthread_kill, [main, signal.SIGINT]).start()
            regroup(old[1], 60)
        assert len(kept(stack, regroup(old[0], 0.3)).processes) == 1
        with pytest.raises(clique.CollectiveTimeoutError, match="rank 2 came too late") as raised:
            regroup(old[1], 60)
        assert raised.value.ranks == [2]


def test_join_gives_up_when_its_check_raises_and_frees_the_name():
    name, checks = clique.unique_id().encode(), iter(range(3))
    with pytest.raises(StopIteration):
        join(Place(name, 0, 2), 60, lambda: next(checks))
    with ExitStack() as stack:
        assert kept(stack, join(Place(name, 0, 1), 30)).place.size == 1

"""Who gets a vacant place, and when a clique grows: the rules without sockets."""

import os
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rules
from clique_daemon._state import across_nodes
from clique_daemon._state.control import ControlBlock
from clique_daemon._state.model import RefusedError
from clique_daemon._state.rejoin import DOUBT_SECONDS, SETTLING_SECONDS
from clique_proto.layout import Failure, Header, Slot, State, ranks_in
from clique_proto.v1.clique_pb2 import JoinRequest, NotFormed, ShrinkRequest
from clique_proto.v1.lease_pb2 import Places, Resume
from rules import fail, read, write_rank

RESPAWNED = JoinRequest.REJOIN_OR_FORM


class Node(rules.Node):
    def __init__(self, **limits):
        super().__init__(**limits)
        self.now = self.registry.waiting_room.clock()
        self.registry.waiting_room.clock = lambda: self.now

    def wait(self, seconds=SETTLING_SECONDS + 1):
        self.now += seconds
        for lease in self.leases:
            self.registry.review(lease)

    def rejoin(self, place, size, *, uid=1, mode=JoinRequest.REJOIN, again=False):
        request = JoinRequest(token=self.lease(uid).token, name=b"job", rank=place, size=size)
        request.MergeFrom(JoinRequest(timeout_seconds=5, process=99, mode=mode, again=again))
        return self.registry.join(request, self.answers.append)

    def grow(self, old):
        request = ShrinkRequest(token=self.lease().token, old_token=old.token, grow=True)
        return self.registry.shrink(request, self.answers.append)

    def without(self, size, *lost):
        """The leases of a clique that has shrunk."""
        old = self.form(size)
        for rank in lost:
            self.end(old[rank])
        survivors = [lease for lease in old if lease.rank not in lost]
        new = [self.shrink(lease) for lease in survivors]
        for lease in survivors:
            self.leave(lease)
        self.answers.clear()
        return new

    def leave(self, lease):
        write_rank(lease, state=State.LEFT)
        self.end(lease)

    def take_back(self, earlier):
        clique, lease = earlier.clique, self.lease()
        place = Resume(clique=clique.id, name=b"job", rank=earlier.rank, processes=clique.processes)
        place.vacant, place.joined = clique.formed.vacant, clique.formed.joined
        self.registry.resume(lease, place, clique.control.fd)
        return lease


@pytest.fixture
def node():
    with Node() as node:
        yield node


def wanted(lease):
    return list(ranks_in(read(lease, Header).newcomers))


def test_block_shows_who_waits_until_it_has_gone(node):
    (survivor,) = node.without(3, 0, 2)
    first, second = node.rejoin(0, 3), node.rejoin(2, 3)
    assert wanted(survivor) == [0, 2]
    node.end(first)
    assert wanted(survivor) == [2]
    node.registry.time_out(second)
    assert wanted(survivor) == [] and node.refusals()[-1] == (NotFormed.TIMEOUT, [1])


def test_replacement_that_is_quicker_than_the_news_of_a_death_is_not_refused(node):
    old = node.form(2)
    node.wait()
    node.rejoin(1, 2)
    node.wait(DOUBT_SECONDS / 2)
    node.end(old[1])
    node.wait()
    assert not node.answers and wanted(node.shrink(old[0])) == [1]


def test_second_process_for_a_place_is_refused_and_the_first_keeps_it(node):
    (survivor,) = node.without(2, 0)
    first, second = node.rejoin(0, 2), node.rejoin(0, 2)
    node.wait()
    assert "another process is waiting" in node.answers[0].not_formed.message
    assert node.grow(survivor).clique is first.clique is not None and not second.clique


def test_name_that_two_jobs_have_is_refused_where_both_lack_the_place(node):
    first, second = node.without(3, 0, 1), node.without(3, 0)
    node.rejoin(0, 3), node.rejoin(1, 3)
    node.wait()
    assert ["2 running cliques" in answer.not_formed.message for answer in node.answers] == [True]
    assert (wanted(first[0]), wanted(second[0])) == ([1], [])


@pytest.mark.parametrize("mode", [JoinRequest.REJOIN, RESPAWNED])
def test_newcomer_is_told_when_its_job_has_finished(node, mode):
    (survivor,) = node.without(2, 0)
    node.rejoin(0, 2, mode=mode)
    node.leave(survivor)
    node.wait()
    assert node.refusals() == [(NotFormed.NOT_RUNNING, [])]


def test_respawned_ranks_start_afresh_if_the_last_survivor_dies_too(node):
    (survivor,) = node.without(2, 0)
    node.rejoin(0, 2, mode=RESPAWNED)
    node.end(survivor)
    node.wait()
    node.rejoin(1, 2, mode=RESPAWNED)
    assert [(len(a.formed.processes), a.formed.joined) for a in node.answers] == [(2, 0)] * 2


def test_new_daemon_waits_for_the_clique_before_it_refuses(node):
    (survivor,) = node.without(2, 0)
    with Node() as later:
        later.rejoin(0, 2, mode=RESPAWNED)
        later.wait(SETTLING_SECONDS / 2)
        assert wanted(later.take_back(survivor)) == [0] and not later.answers


def test_newcomer_outlasts_a_grow_of_which_the_last_daemon_told_nobody(node):
    (survivor,) = node.without(2, 0)
    node.rejoin(0, 2)
    node.grow(survivor)
    with Node() as later:
        newcomer = later.rejoin(0, 2, again=True)  # which is reviewed first
        later.grow(later.take_back(survivor))
        later.wait()
        assert newcomer.clique and newcomer.clique.places == (0, 1), later.answers


def test_new_daemon_forgets_a_newcomer_that_does_not_ask_again(node):
    (survivor,) = node.without(2, 0)
    node.rejoin(0, 2)
    with Node() as later:
        assert wanted(later.take_back(survivor)) == []


def test_no_room_refuses_the_newcomer_and_leaves_the_clique_as_it_is(node, monkeypatch):
    def full(size):
        raise OSError("it is full")

    (survivor,) = node.without(2, 0)
    node.rejoin(0, 2)
    with monkeypatch.context() as patch:
        patch.setattr(ControlBlock, "create", full)
        node.grow(survivor)
    assert node.refusals() == [(NotFormed.NO_RESOURCES, []), (NotFormed.NO_NEWCOMERS, [])]
    assert wanted(survivor) == []
    assert node.rejoin(0, 2) and node.grow(survivor).clique.places == (0, 1)


@pytest.mark.parametrize("other", ["dies", "closes", "shrinks", "stays away"])
def test_grow_takes_every_rank_or_forms_nothing(node, other):
    old = node.without(3, 1)
    newcomer, waiting = node.rejoin(1, 3), node.grow(old[0])
    if other == "dies":
        node.end(old[1])
    elif other == "closes":
        node.leave(old[1])
    elif other == "shrinks":
        fail(old[1], Failure.ABORTED, [1])
        node.shrink(old[1])
    else:
        node.registry.time_out(waiting)
    cause = NotFormed.TIMEOUT if other == "stays away" else NotFormed.LOST
    assert node.refusals() == [(cause, [] if other in ("dies", "shrinks") else [1])]
    assert newcomer.rejoining and not read(old[0], Header).survivors


@pytest.mark.parametrize("told", ["survivor", "newcomer", "nobody"])
def test_daemon_that_dies_while_it_answers_leaves_one_successor(node, told):
    old = node.without(3, 0)
    new = [node.rejoin(0, 3), *map(node.grow, old)]
    with Node() as later:
        back = [later.take_back(lease) for lease in old]
        again = [later.grow(back[1])]
        if told != "survivor":
            again.append(later.grow(back[0]))
        if told != "newcomer":
            again.append(later.rejoin(0, 3, again=True))
        assert not later.answers
        if told != "nobody":
            again.append(later.take_back(new[told == "survivor"]))
        later.wait()
        (successor,) = {lease.clique for lease in again}
        assert sorted(successor.members) == [0, 1, 2] and successor.formed == new[0].clique.formed
        assert os.path.sameopenfile(successor.control.fd, new[0].clique.control.fd) == (
            told != "nobody"
        )


def test_rank_that_missed_the_answer_that_nobody_waits_gets_it_from_the_next_daemon(node):
    old = node.without(3, 0)
    write_rank(old[1], slots=(Slot * 2)(Slot(), Slot(step=1)))
    node.rejoin(0, 3)
    node.grow(old[0])
    assert node.refusals() == [(NotFormed.NO_NEWCOMERS, [])]


@pytest.mark.parametrize("vacant", [1 << 3, 1 << 63, 2**63 - 1])
def test_impossible_vacancies_are_refused(node, vacant):
    control = node.form(2)[0].clique.control
    with pytest.raises(RefusedError, match="vacant"):
        node.registry.resume(node.lease(), Resume(processes=[1, 2], vacant=vacant), control.fd)


@pytest.mark.parametrize("places", [Places(held=[5]), Places(held=[0, 1], vacant=range(2, 67))])
def test_impossible_places_across_nodes_are_refused(node, places):
    clique = node.form(2)[0].clique
    with pytest.raises(RefusedError, match="places"):
        across_nodes.update(clique, places)
    with pytest.raises(RefusedError, match="places"):
        resume = Resume(processes=[1, 2], places=places)
        node.registry.resume(node.lease(), resume, clique.control.fd)
    assert clique.across is None


def test_a_newcomers_address_stays_text(node):
    clique = node.form(1)[0].clique
    across_nodes.update(clique, Places(held=[0], vacant=[1], wanted={1: "\x1b[2J\n"}))
    (vacancy,) = across_nodes.vacancies(clique, clique.across)
    assert vacancy.address == r"\x1b[2J\n"


ACTIONS = ["kill", "rejoin", "rejoin", "give up", "regroup", "regroup", "restart"]


@given(st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(0, 3)), min_size=8, max_size=40))
def test_any_history_keeps_ranks_in_order_and_each_place_to_one_process(history):
    with ExitStack() as stack:
        node = stack.enter_context(Node())
        ranks, waiting, failed = dict(enumerate(node.form(4))), {}, False
        for action, place in history:
            if action == "kill" and place in ranks and len(ranks) > 1:
                node.end(ranks.pop(place))
                failed = True
            elif action == "rejoin":
                lease = node.rejoin(place, 4)
                node.wait()
                assert bool(lease.rejoining) == (place not in ranks and place not in waiting)
                waiting |= {place: lease} if lease.rejoining else {}
            elif action == "give up" and place in waiting:
                node.end(waiting.pop(place))
            elif action == "restart":
                # The earlier daemon is left as it is, until the end.
                node = stack.enter_context(Node())
                waiting = {place: node.rejoin(place, 4, again=True) for place in waiting}
                ranks = {place: node.take_back(lease) for place, lease in ranks.items()}
            elif action == "regroup":
                ask, joined = (node.shrink, {}) if failed else (node.grow, waiting)
                new = {place: ask(lease) for place, lease in ranks.items()} | joined
                if failed or joined:
                    for lease in ranks.values():
                        node.leave(lease)
                    (clique,) = {lease.clique for lease in new.values()}
                    assert [new[place].rank for place in sorted(new)] == list(range(len(new)))
                    assert clique.places == tuple(sorted(new))
                    assert ranks_in(clique.formed.joined) == tuple(sorted(joined))
                    ranks, waiting, failed = new, waiting if failed else {}, False
                else:
                    assert not any(lease.clique for lease in new.values())
            survivor = next(iter(ranks.values()))
            assert wanted(survivor) == sorted(waiting)
            assert survivor.clique.vacancies() == [p for p in range(4) if p not in ranks]

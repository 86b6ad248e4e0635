"""split and split_strided."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calls
import clique_client as clique
import harness
from calls import blamed, check_all, members
from clique_client._bootstrap import join
from clique_client._engine import forming
from clique_client._engine import teams as team_rules
from clique_client._engine.dispatcher import Dispatcher
from harness import caught, die, eventually, holdings

SIZE = 4


@pytest.fixture(scope="module")
def ranks(Ranks):
    with Ranks(SIZE) as ranks:
        yield ranks


def roll_call(team, name):
    if team is None:
        return None
    with team:
        names = members(team, name)
        assert names[team.rank] == name and len(names) == team.size
        return names


def test_any_colors_and_keys_give_teams_in_key_and_then_rank_order(ranks):
    drawn = []
    colors, keys = st.sampled_from([0, 1, 2**62, None, -1]), st.sampled_from([0, 1, -(2**63)])

    @settings(max_examples=10)
    @given(st.lists(st.tuples(colors, keys), min_size=SIZE, max_size=SIZE))
    def draw(choices):
        drawn.append(choices)

    draw()
    results = ranks.run(lambda c: [roll_call(c.split(*case[c.rank]), c.rank) for case in drawn])
    for rank, teams in enumerate(results):
        for case, team in zip(drawn, teams, strict=True):
            mates = sorted(
                (key, r) for r, (color, key) in enumerate(case) if color == case[rank][0]
            )
            assert team == (None if case[rank][0] in (None, -1) else [r for _, r in mates])


@given(st.integers(-2, 9), st.integers(-9, 9), st.integers(-1, 9), st.integers(1, 8))
def test_triplet_is_taken_exactly_when_it_names_distinct_ranks(start, stride, size, parent):
    named = [start + stride * index for index in range(size)]
    if named and len(set(named) & set(range(parent))) == size:
        assert team_rules.strided_ranks(start, stride, size, parent) == named
    else:
        assert type(caught(team_rules.strided_ranks, start, stride, size, parent)) is ValueError


def test_strided_teams(ranks):
    cases = {(0, 2, 2): [0, 2], (3, -1, 3): [3, 2, 1], (2, 0, 1): [2], (0, 1, 4): [0, 1, 2, 3]}
    results = ranks.run(lambda c: [roll_call(c.split_strided(*case), c.rank) for case in cases])
    assert results == [[t if rank in t else None for t in cases.values()] for rank in range(SIZE)]


def test_nested_and_overlapping_teams_work_at_once_and_outlive_their_parent(ranks):
    def member(comm):
        comm.timeout = 25
        row, column = comm.split(comm.rank // 2), comm.split(comm.rank % 2)
        tail = comm.split_strided(1, 1, 3)
        inner = tail and tail.split_strided(2, -2, 2)
        teams = [team for team in (comm, row, column, tail, inner) if team]
        assert {team.timeout for team in teams} == {25}
        order = teams[::-1] if comm.rank % 2 else teams
        works = [calls.plain(team, "all_to_all", 70_000, async_op=True) for team in order]
        for team, work in zip(order, works, strict=True):
            calls.verify(team, "all_to_all", work.wait(), 70_000)
        comm.close()
        for team in teams[1:]:
            check_all(team)
        return [roll_call(team, comm.rank) for team in teams[1:]]

    assert ranks.run(member) == [
        [[0, 1], [0, 2]],
        [[0, 1], [1, 3], [1, 2, 3], [3, 1]],
        [[2, 3], [0, 2], [1, 2, 3]],
        [[2, 3], [1, 3], [1, 2, 3], [3, 1]],
    ]


def test_threads_form_teams(run):
    teams = run(4, lambda comm: roll_call(comm.split(comm.rank % 2), comm.rank), threads=4)
    assert teams == [[0, 2], [1, 3]] * 2


def test_bad_arguments_on_all_ranks_harm_nobody(ranks):
    def member(comm):
        for kind, words, call, *arguments in [
            (ValueError, "leave the range", comm.split_strided, 1, 2, 3),
            (ValueError, "leave the range", comm.split_strided, -1, 1, 2),
            (ValueError, "leave the range", comm.split_strided, 0, 2**62, 2**62),
            (ValueError, "at least 1", comm.split_strided, 0, 1, 0),
            (ValueError, "twice", comm.split_strided, 0, 0, 2),
            (TypeError, "stride must be an integer", comm.split_strided, 0, 1.0, 2),
            (TypeError, "color must be an integer", comm.split, "red"),
            (ValueError, "key must fit", comm.split, 0, 2**63),
        ]:
            error = caught(call, *arguments)
            assert type(error) is kind and words in str(error), error
        return roll_call(comm.split(0), comm.rank)

    assert ranks.run(member) == [[0, 1, 2, 3]] * SIZE


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (
            lambda comm: comm.split_strided(0, 1, 3),
            "rank 0 gave (0, 1, 2), but rank 3 gave (0, 1, 3)",
        ),
        (lambda comm: comm.split(0), "split(cpu)"),
        (lambda comm: comm.barrier(), "barrier"),
        (lambda comm: (caught(comm.split_strided, 0, 9, 2), comm.barrier()), "refused"),
    ],
    ids=["triplet", "split", "barrier", "out of range"],
)
def test_rank_outside_the_team_that_differs_raises_on_all(ranks, odd, words):
    def member(comm):
        return caught(odd, comm) if comm.rank == 3 else caught(comm.split_strided, 0, 1, 2)

    errors = ranks.run(member)
    assert blamed(errors) == (clique.MismatchError,) and words in str(errors[0])


def test_failure_of_a_team_leaves_its_parent_and_the_other_team_sound(ranks):
    def member(comm):
        with comm.split(comm.rank % 2, -comm.rank) as team:
            if comm.rank == 1:
                team.abort("enough")
            error = caught(team.barrier) if comm.rank % 2 else check_all(team)
        check_all(comm)
        return str(error)

    assert ranks.run(member) == ["None", "rank 1 aborted the clique: enough"] * 2


def test_closed_teams_leave_nothing_behind(ranks):
    def member(comm):
        def held():
            return holdings(), threading.active_count()

        roll_call(comm.split(0), 0)
        time.sleep(0.05)
        before = held()
        for _ in range(5):
            with comm.split(comm.rank % 2) as team:
                calls.plain(team, "all_gather", async_op=True).wait()
        eventually(lambda: len(held()[0]) <= len(before[0]) and held()[1] <= before[1])

    ranks.run(member)


@pytest.mark.one_node("it has a daemon of its own")
def test_teams_memory_and_shrink_work_after_the_daemon_has_restarted(ranks, tmp_path):
    name, directory = clique.unique_id(), tmp_path / "daemon"

    def member(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CLIQUE_DIR", str(directory))
            with clique.init(name, rank=rank, size=SIZE, timeout=60) as comm:
                comm.barrier()
                (tmp_path / "joined").touch()
                eventually((tmp_path / "restarted").exists, 60)
                team, x = comm.split(rank % 2), comm.empty(1, "int8")
                with comm.shrink() as new:
                    return roll_call(team, rank), new.size, x.shape

    with harness.daemon(directory) as first:
        ranks.start_raw(member)
        eventually((tmp_path / "joined").exists, 60)
        first.kill()
    with harness.daemon(directory):
        (tmp_path / "restarted").touch()
        assert ranks.results() == [([0, 2], SIZE, (1,)), ([1, 3], SIZE, (1,))] * 2


def test_forked_child_can_use_no_team_message_or_memory_and_harms_none(ranks):
    def member(comm):
        team, x = comm.split(comm.rank // 2), comm.empty(1, "int64")
        work = team.recv(x, 1 - team.rank, async_op=True)
        if (child := os.fork()) == 0:
            try:
                uses = [work.wait, team.barrier, comm.shrink, lambda: comm.split(0)]
                uses += [lambda: team.send(x, 0), lambda: comm.free(x), lambda: comm.peer(x, 0)]
                refused = all("forked" in str(caught(use)) for use in uses)
                team.close()
                os._exit(0 if refused else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        comm.barrier()
        with team:
            team.send(np.array([comm.rank]), 1 - team.rank)
            return work.wait()[0]

    assert ranks.run(member) == [1, 0, 3, 2]


POINTS = {"join": forming, "start": Dispatcher}  # in the forming of a team


@pytest.mark.parametrize("where", POINTS)
def test_rank_that_dies_while_teams_form_is_named_by_its_number_in_the_parent(run, where):
    def member(comm):
        if comm.rank == 2:
            calls.before_next(POINTS[where], where, die)
        return caught(comm.split_strided, 1, 1, 2)

    assert blamed(run(3, member, deaths=[2])[:2]) == (clique.PeerLostError, 2)


@pytest.mark.parametrize("where", POINTS)
def test_rank_that_stalls_while_teams_form_is_named_by_its_number_in_the_parent(
    ranks, where, tmp_path
):
    def member(comm):
        if comm.rank == 2:
            calls.before_next(team_rules, "_form", lambda: setattr(comm, "timeout", 0.2))
        if comm.rank == 3:
            calls.before_next(
                POINTS[where], where, lambda: eventually((tmp_path / "failed").exists)
            )
        error = caught(comm.split_strided, 2, 1, 2)
        (tmp_path / "failed").touch()
        return error

    assert blamed(ranks.run(member)) == (clique.CollectiveTimeoutError, 3)


def test_split_waits_for_a_daemon_that_is_restarting(tmp_path):
    def member(comm):
        comm.barrier()
        (tmp_path / f"joined{comm.rank}").touch()
        eventually((tmp_path / "stopped").exists)
        with comm.split(0) as team:
            return members(team, comm.rank)

    with harness.Ranks(2, env={"CLIQUE_DIR": str(tmp_path)}) as ranks:
        with harness.daemon(tmp_path):
            ranks.start(member)
            eventually(lambda: len(list(tmp_path.glob("joined*"))) == 2)
        (tmp_path / "stopped").touch()
        time.sleep(2.2)  # longer than a rank waits for a daemon that it has never met
        with harness.daemon(tmp_path):
            assert ranks.results() == [[0, 1]] * 2


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("where", ["join", "_attach", "Session", "start"])
@pytest.mark.parametrize("fate", ["dies", "is interrupted"])
def test_second_fault_while_teams_form_is_told_at_once_without_the_daemon(
    tmp_path, how, where, fate
):
    owner = {"_attach": join, "start": Dispatcher}.get(where, forming)

    def member(comm):
        def strike():
            time.sleep(0.05)
            os.kill(daemon_pid, how)
            os.kill(os.getpid(), signal.SIGKILL if fate == "dies" else signal.SIGINT)
            time.sleep(0.2)

        if comm.rank == 2:
            calls.before_next(owner, where, strike)
        return caught(comm.split_strided, 1, 1, 2)

    with harness.daemon(tmp_path) as daemon:
        daemon_pid, deaths = daemon.pid, [2] * (fate == "dies")
        options = {"env": {"CLIQUE_DIR": str(tmp_path)}, "timeout": 600, "seconds": 15}
        errors = harness.run(3, member, deaths=deaths, **options)[:2]
    assert blamed(errors) == ((clique.PeerLostError, 2) if deaths else (clique.AbortedError,))

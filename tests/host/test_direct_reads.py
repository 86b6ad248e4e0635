"""A long scatter's pieces are read from the root's own array, where the system allows that."""

import time

import numpy as np
import pytest

import clique_client as clique
import harness
from clique_client._cli.doctor import host
from clique_client._shm import engine
from clique_client._shm.plan import DIRECT_BYTES
from reference import assert_same_bits, data

LONG = DIRECT_BYTES // 4 + 1


def check_scatters(comm):
    for root, count in enumerate([LONG // 3, LONG // 3 + 1, 4 * LONG]):
        x = data(root, 3 * count)
        want = np.split(x, 3)[comm.rank].copy()
        out = np.split(x, 3)[root] if comm.rank == root == 1 else np.empty_like(want)
        comm.scatter(x if comm.rank == root else None, root, out=out)
        assert_same_bits(out, want)
    return comm.explain(x, "scatter")


@pytest.mark.parametrize("refused", ["never", "at set-up", "later"])
def test_results_are_right_whenever_the_system_refuses_a_rank(refused):
    def rank(comm):
        with pytest.MonkeyPatch.context() as patch:
            if refused == "at set-up" and comm.rank == 2:
                patch.setattr(engine, "read_process", lambda *_: b"")
            team = comm.split(0)
        with team:
            if refused == "later" and comm.rank == 2 and not team._dispatcher.host.plan.unreadable:
                team._dispatcher.member.read_directly(DIRECT_BYTES, [2**31 - 1] * 3)
            return check_scatters(team), comm._dispatcher.host.plan.unreadable

    for path, system_refuses in harness.run(3, rank):
        assert ("own array" in path) == (refused != "at set-up" and not system_refuses)
        assert "own array" in path or "may not read" in path


def test_doctor_says_what_ranks_find():
    paths = harness.run(2, lambda comm: comm.explain(data(0, LONG + 1), "scatter"))
    assert host._direct_reads().outcome == ("ok" if "own array" in paths[0] else "absent")


def test_the_root_may_not_overwrite_a_piece_that_a_peer_reads():
    def rank(comm):
        x = data(0, 2 * LONG)
        with pytest.raises(ValueError, match="overlap"):
            comm.scatter(x, comm.rank, out=np.split(x, 2)[1 - comm.rank])

    harness.run(2, rank)


def test_a_reader_that_outlasts_the_roots_call_gets_an_error_and_no_result():
    """The root gives up while its array is being read, and overwrites it."""

    def rank(comm):
        x = np.ones(1 << 28, "uint8")
        is_root = comm.rank == 1
        out = np.split(x, 2)[1] if is_root else np.empty(len(x) // 2, "uint8")
        comm.barrier()
        try:
            comm.timeout = 0.001 if is_root else 30
            comm.scatter(x if is_root else None, 1, out=out)
        except clique.CliqueError:
            x[...] = 2
            time.sleep(0.2)
            return True
        return bool((out == 1).all())

    assert harness.run(2, rank) == [True, True]

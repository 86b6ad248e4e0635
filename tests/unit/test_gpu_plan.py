"""The GPU's planning is pure, so it is tested without one."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clique_client import UnsupportedError
from clique_client._cli.doctor.gpu import pcie_link
from clique_client._gpu.outcome import InPlace, Outcome, Progress
from clique_client._gpu.plan import Algorithm, Barrier, GpuInfo, Placement
from clique_client._runtime.base import Capability
from clique_kernels import shapes
from clique_kernels._host import seq, share
from clique_proto.layout import Collective

GATES = Capability.GATES
MPS = Capability.GATES | Capability.CONCURRENT_PROCESSES


def placement(processes, gpus, capabilities=GATES, multiprocessors=132):
    pairs = zip(processes, gpus, strict=True)
    return Placement(tuple(GpuInfo(p, bytes([g]), capabilities, multiprocessors) for p, g in pairs))


@pytest.mark.parametrize(
    ("place", "eager", "captured"),
    [
        (placement([0, 1], [0, 1]), Barrier.SPIN, Barrier.SPIN),
        (placement([0, 0], [0, 1]), Barrier.SPIN, Barrier.SPIN),
        (placement([0, 1], [0, 0], MPS), Barrier.SPIN, Barrier.SPIN),
        (placement([0, 1], [0, 0]), Barrier.GATES, Barrier.GATES),
        (placement([0, 1, 2], [0, 0, 1]), Barrier.GATES, Barrier.GATES),
        (placement([0, 0, 1], [0, 0, 0], MPS), Barrier.GATES, Barrier.GATES),
        (placement([0, 0], [0, 0]), Barrier.EVENTS, Barrier.SPIN),
        (placement([0], [0]), Barrier.EVENTS, Barrier.EVENTS),
        (placement([0, 1], [0, 0], Capability(0)), Barrier.SPIN, Barrier.SPIN),
    ],
)
def test_how_ranks_meet(place, eager, captured):
    assert (place.barrier(False)[0], place.barrier(True)[0]) == (eager, captured)


def test_threads_of_several_processes_need_gates():
    with pytest.raises(UnsupportedError, match="gates"):
        placement([0, 0, 1], [0, 0, 0], Capability(0)).barrier(False)


@given(st.integers(2, 64), st.booleans(), st.integers(1, 200), st.integers(1, 1 << 24))
def test_spinning_grids_hold_the_message_and_leave_room(size, shared, multiprocessors, nbytes):
    place = placement(range(size), [0] * size if shared else range(size), MPS, multiprocessors)
    algorithm = place.algorithm(Collective.ALL_REDUCE, nbytes)
    blocks = place.table.blocks(list(Algorithm).index(algorithm), nbytes)
    if algorithm is not Algorithm.MOVE:
        assert 1 <= blocks <= shapes.MAX_BLOCKS
        assert blocks == 1 or 2 * blocks * (size if shared else 1) <= multiprocessors
    if algorithm is Algorithm.PUSH:
        assert blocks <= place.push_blocks and blocks * shapes.MOST_THREADS * 16 >= nbytes
    if algorithm is Algorithm.ONE_SHOT:
        assert blocks * shapes.TILE_BYTES >= nbytes
    assert shapes.WORKSPACE_BYTES + shapes.inbox_bytes(place.push_blocks, size) < 8 << 20


@given(st.integers(0, 1 << 33), st.integers(1, 64))
def test_slices_tile_the_message_and_stay_aligned(nbytes, parts):
    end = 0
    for part in range(parts):
        ((start, stop, _, _),) = share(Collective.ALL_REDUCE, 0, [nbytes] * parts, part, parts)
        assert start == end and (start % 256 == 0 or start == stop)
        end = stop
    assert end == nbytes


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize(
    ("collective", "lengths", "read", "written"),
    [
        (Collective.ALL_REDUCE, (100, 0, 0, 0), 400, 400),
        (Collective.REDUCE, (100, 0, 0, 0), 400, 100),
        (Collective.BROADCAST, (100, 0, 0, 0), 100, 300),
        (Collective.ALL_GATHER, (10, 0, 40, 50), 100, 400),
        (Collective.REDUCE_SCATTER, (10, 0, 40, 50), 400, 100),
        (Collective.GATHER, (25,) * 4, 100, 100),
        (Collective.SCATTER, (25,) * 4, 100, 100),
    ],
)
def test_no_collective_moves_more_than_it_must(collective, lengths, read, written, workers):
    work = [
        each for rank in range(workers) for each in share(collective, 1, lengths, rank, workers)
    ]
    assert sum((stop - start) * givers for start, stop, givers, _ in work) == read
    assert sum((stop - start) * takers for start, stop, _, takers in work) == written


@given(st.sampled_from([0, 5, 2**31 - 3]), st.integers(0, 6))
def test_outcome_tells_finished_torn_and_untouched_calls_apart_across_a_wrap(first, struck):
    seqs = [seq(first + index) for index in range(8)]
    before, at = seqs[struck], seqs[struck + 1]

    def fates(ranks, barrier, stranded=False, in_rounds=False, copied_back=False):
        outcome = Outcome.read([Progress(*each) for each in ranks], 1, barrier, stranded, seqs[-1])
        torn = [t for t in seqs if outcome.tore(InPlace(t, None, 0, [], in_rounds, copied_back))]
        return [t for t in seqs if outcome.failed(t)], torn

    failed = seqs[struck + 1 :]
    assert fates([(at, 0, 0), (at, 0, 0)], Barrier.SPIN) == ([], [])
    assert fates([(before, at, 0), (before, at, 0)], Barrier.SPIN) == (failed, [])
    assert fates([(at, 0, 0), (before, at, 0)], Barrier.SPIN) == (failed, [at])
    assert fates([(before, at, 0), (before, at, 0)], Barrier.SPIN, copied_back=True) == (
        failed,
        failed,
    )
    assert fates([(before, at, 0), (before, at, 0)], Barrier.SPIN, in_rounds=True) == (failed, [])
    assert fates([(before, 0, before), (0, 0, 0)], Barrier.GATES, True, True) == (failed, [before])
    assert fates([(at, 0, at), (0, 0, 0)], Barrier.GATES) == ([], [])
    assert fates([(at, 0, before), (0, 0, 0)], Barrier.GATES, True) == (failed, [at])
    assert fates([(before, 0, before), (0, 0, 0)], Barrier.GATES, True) == (failed, [])
    assert fates([(before, at, 0), (0, 0, 0)], Barrier.EVENTS) == (failed, [])


@pytest.mark.parametrize("nbytes", [1 << 20, 8 << 20, 1 << 30])
def test_between_gpus_a_call_leaves_most_multiprocessors_to_the_job(nbytes):
    apart, together = placement([0, 1], [0, 1]).table, placement([0, 1], [0, 0], MPS).table
    two_shot = list(Algorithm).index(Algorithm.TWO_SHOT)
    assert apart.move_grid(nbytes) == apart.blocks(two_shot, nbytes) == 36
    assert together.move_grid(nbytes) > 36


@pytest.mark.parametrize(
    ("other", "link"),
    [
        ("pci0000:17/0000:17:01.0/0000:18:00.0/0000:19:10.0/0000:1b:00.0", "a PCIe switch"),
        ("pci0000:17/0000:17:02.0/0000:1c:00.0", "PCIe through the CPU"),
        ("pci0000:97/0000:97:01.0/0000:98:00.0", "PCIe through the CPU"),
    ],
)
def test_doctor_tells_pcie_links_apart(other, link):
    first = Path("/sys/devices/pci0000:17/0000:17:01.0/0000:18:00.0/0000:19:08.0/0000:1a:00.0")
    assert pcie_link(first, Path("/sys/devices", other)) == link

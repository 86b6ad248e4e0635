import contextlib

import pytest

import harness
import stand_in
from stand_in_tools import PROCESSES


@pytest.fixture(scope="module")
def _pools():
    with contextlib.ExitStack() as cleanup:
        yield {}, cleanup


@pytest.fixture
def place():
    return PROCESSES


@pytest.fixture
def run(_pools, place):
    """Runs `function(comm, gpu, stream)`, where the stream is the rank's own."""
    pools, cleanup = _pools
    if place not in pools or not pools[place].sound:
        pools[place] = cleanup.enter_context(harness.Ranks(place[0], threads=place[1]))
        pools[place].start_raw(stand_in.install)
        pools[place].results()

    def run(function, **options):
        def rank(comm):
            stream = stand_in.GPU.create_stream()
            comm.barrier(device="cuda")
            comm.synchronize()
            comm.barrier()
            result = function(comm, stand_in.GPU, stream)
            stand_in.GPU.destroy_stream(stream)
            return result

        return pools[place].run(rank, seconds=40, **options)

    return run

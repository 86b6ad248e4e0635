import pytest

import harness
import mix


@pytest.mark.parametrize(("size", "threads", "calls"), [(3, 1, 10_000), (2, 1, 1000), (5, 5, 300)])
def test_a_random_mix_of_calls_matches_numpy(size, threads, calls):
    def rank(comm):
        mix.Mix(comm, mix.OnHost(), seed=size, longest=1_500_000).run(calls)
        return comm.stats()

    for stats in harness.run(size, rank, threads=threads):
        assert stats["calls"] > calls / 3 and stats["messages"] > calls / 10

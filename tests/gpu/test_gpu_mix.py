"""A random mix of every kind of call, in every placement."""

import gpu_tools as gpu
import mix

CALLS = {
    ("mps", 3): 10_000,
    ("mps", 8): 400,
    ("processes", 2): 2000,
    ("processes", 4): 500,
    ("threads", 3): 1500,
    ("mixed", 4): 400,
}
pytestmark = gpu.on(*CALLS)


def test_a_random_mix_of_calls_matches_numpy(ranks):
    calls = CALLS[ranks.kind, ranks.size]
    own_streams = ranks.kind == "mixed"

    def rank(comm):
        # Teams that span processes would wait for each other on a stream that threads share.
        with gpu.new_stream() if own_streams else gpu.cupy().cuda.Stream.null:
            mix.Mix(comm, gpu.OnGpu(), seed=comm.size, longest=6_000_000).run(calls)
        return comm.stats()

    for stats in ranks.run(rank, seconds=150):
        assert stats["symmetric_calls"] and stats["staged_calls"] and stats["messages"]

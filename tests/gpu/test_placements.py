"""Exact results wherever the ranks are."""

import random
import time

import numpy as np

import gpu_tools as gpu
import reference

pytestmark = gpu.on(
    *((kind, size) for kind in ("processes", "mps", "threads") for size in (2, 3, 4, 8)),
    ("mixed", 4),
    ("processes", 1),
)


def test_ranks_meet_in_the_way_that_suits_their_placement(ranks):
    def rank(comm):
        gpu.check_every_algorithm(comm)
        return [comm.explain(gpu.mine(comm, count)) for count in gpu.COUNTS], comm.stats()

    way = {"mps": "kernels spin", "threads": "on the host"}.get(ranks.kind, "gates")
    for paths, stats in ranks.run(rank):
        assert ranks.size == 1 or all(way in path for path in paths), paths
        assert "no copy" in paths[-1]
        assert stats["staged_calls"] == stats["host_fallback"] == 0
        assert stats["device_bytes"] <= 64 << 20
        if ranks.kind == "mps":
            names = [path.split("; ")[1].split(" (")[0] for path in paths]
            medium = {2: "push", 3: "one-shot", 4: "one-shot", 8: "two-shot"}[ranks.size]
            assert names == ["push", medium, "two-shot", "two-shot between two barriers"]


def test_a_mix_of_sizes_around_every_threshold_with_late_ranks_and_reused_buffers(ranks):
    def rank(comm):
        gpu.keep_busy(0)
        comm.barrier(device="cuda")
        limits = comm._dispatcher.gpu._executor._placement.limits
        edges = [16, 2048, 16384, limits.push, limits.one_shot, limits.two_shot]
        shared, own = random.Random(1), random.Random(comm.rank)
        cases = [(max(edge + step, 0), "uint8") for edge in [0, *edges] for step in (-1, 0, 1)]
        cases += [(edge // 4 + step, "float32") for edge in edges[:-1] for step in (-1, 0, 1)]
        shared.shuffle(cases)
        inputs = [gpu.mine(comm, *case, round) for round, case in enumerate(cases)]
        results = [gpu.cupy().empty_like(x) for x in inputs]
        for x, result in zip(inputs, results, strict=True):
            gpu.keep_busy(own.choice([0, 0, 3e-4]))
            time.sleep(own.choice([0, 0, 1e-3]))
            if own.random() < 0.5:
                comm.all_reduce(x, out=result)
            else:
                result.data.copy_from_async(comm.all_reduce(x).data, x.nbytes)
            gpu.poison(x)
        for round, result in enumerate(results):
            gpu.check(comm, result, round)

    ranks.run(rank)


def test_layouts_that_differ_by_rank_leave_the_bytes_around_them_alone(ranks):
    def layouts(base, rows):
        n = rows * 6
        return [
            base[4 : 4 + n].reshape(rows, 6),
            base[1 : 1 + n].reshape(rows, 6),
            base[3 : 3 + 2 * n : 2].reshape(rows, 6),
            base[2 : 2 + n].reshape(6, rows).T,
            base[8 : 8 + 2 * n].reshape(rows, 12)[::-1, 2:8],
        ]

    def rank(comm):
        for round, rows in enumerate([1, 37, 8_001, 120_001]):
            for shift in (0, 2):
                pick = (comm.rank + round + shift) % 5
                host = reference.data(99, 12 * rows + 16, "float16")
                values = reference.data(comm.rank, 6 * rows, "float16", round)
                layouts(host, rows)[pick][...] = values.reshape(rows, 6)
                base = gpu.upload(host)
                comm.all_reduce(layouts(base, rows)[pick])
                want = reference.expected(comm.size, 6 * rows, "float16", round)
                layouts(host, rows)[pick][...] = want.reshape(rows, 6)
                reference.assert_same_bits(gpu.download(base), host, f"{rows} rows, layout {pick}")

    ranks.run(rank)


def test_graphs_replay_with_new_inputs_among_eager_calls(ranks):
    replays = 1000 if ranks.size == 2 else 60

    def rank(comm):
        with gpu.new_stream():
            small, medium, direct, large = (gpu.mine(comm, count) for count in gpu.COUNTS)
            eager = gpu.mine(comm, 300)
            # The communicator's first GPU call is a captured one.
            first = gpu.capture(comm, lambda: [comm.all_reduce(x) for x in (small, medium)])
            second = gpu.capture(comm, lambda: [comm.all_reduce(x) for x in (direct, large)])
            for round in range(replays):
                arrays = [small, medium, eager] + [direct, large] * (round % 29 == 0)
                for x in arrays:
                    gpu.write(x, reference.data(comm.rank, x.size, round=round))
                first.launch()
                if round % 29 == 0:
                    second.launch()
                comm.all_reduce(eager)
                for x in arrays:
                    gpu.check(comm, x, round)
            comm.synchronize()
            comm.barrier()
            return comm.stats()["captured_calls"]

    assert ranks.run(rank) == [4] * ranks.size


def test_the_bits_are_the_hosts_at_every_size(ranks):
    def rank(comm):
        vector = reference.data(comm.rank, 101, reference.BFLOAT16)
        on_host = comm.all_reduce(vector.copy(), "avg")
        for repeats in (1, 500, 7_000, 25_000):
            result = gpu.download(comm.all_reduce(gpu.upload(np.tile(vector, repeats)), "avg"))
            reference.assert_same_bits(result, np.tile(on_host, repeats))

    ranks.run(rank)

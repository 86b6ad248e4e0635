"""All-reduce of bfloat16 and float16 on the host, over that of as many bytes of float32."""

import argparse
import itertools
import time

import ml_dtypes
import numpy as np
from rig import flags, job
from rig.report import Reading, show_readings

import clique_client as clique
from clique_client._cli.sizes import format_size

_TYPES = ["float32", ml_dtypes.bfloat16, "float16"]
_BYTES_A_TYPE, _FEWEST_CALLS, _MOST_CALLS = 256 << 20, 9, 2000
_LIMIT = 1.3


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_sizes(parser, "8,1K,4K,16K,64K,256K,1M,4M,16M,64M")
    return parser.parse_args()


def _driver() -> int:
    ranks = _options().ranks
    with job.own_daemon():
        return job.run_ranks(ranks)


def _microseconds(comm: clique.Communicator, nbytes: int) -> list[float]:
    """The slowest rank's median for each type. They take turns call by call, in one buffer."""
    values = np.random.default_rng(comm.rank).integers(-2, 3, nbytes // 2, np.int8)
    total = comm.all_reduce(values.astype(np.int16))  # which every type holds exactly
    buffer = np.empty(nbytes, np.uint8)
    arrays = [buffer.view(dtype) for dtype in _TYPES]
    inputs = [values[: len(x)].astype(x.dtype) for x in arrays]
    calls = min(max(_BYTES_A_TYPE // nbytes, _FEWEST_CALLS), _MOST_CALLS)
    samples = np.zeros((calls, len(arrays)))
    for call, (index, x) in itertools.product(range(calls), enumerate(arrays)):
        np.copyto(x, inputs[index])
        comm.barrier()
        start = time.perf_counter_ns()
        comm.all_reduce(x)
        samples[call, index] = time.perf_counter_ns() - start
        comm.barrier()
        if call == 0 and not np.array_equal(x.astype(np.int16), total[: len(x)]):
            raise SystemExit(f"rank {comm.rank}: a wrong sum of {x.dtype}")
    medians: list[float] = comm.all_reduce(np.median(samples, axis=0) / 1e3, "max").tolist()
    return medians


def _rank() -> int:
    options, readings = _options(), []
    with clique.init() as comm:
        job.pin(comm.rank, comm.size)
        for nbytes in options.sizes:
            base, *halves = _microseconds(comm, nbytes)
            for dtype, us in zip(_TYPES[1:], halves, strict=True):
                name = f"{np.dtype(dtype)}, {format_size(nbytes)}"
                readings.append(
                    Reading(name, us / base, "x", _LIMIT, f"{us:.2f} over {base:.2f} µs")
                )
    if comm.rank == 0:
        show_readings(f"16-bit types over float32; {comm.size} ranks", readings, options.json)
    return 0


if __name__ == "__main__":
    job.main(_driver, _rank)

"""The shared and GPU memory that a communicator holds, as the kernel and the driver count it."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from rig import flags, job
from rig.arrays import Arrays
from rig.data import host_data
from rig.report import Reading, show_readings

import clique_client as clique
from clique_client._cli.sizes import format_size

_MIB = 1 << 20
_SHARED_LIMIT = 16
_GPU_LIMIT = 64
_CALLS = 3
# Shared memory as /proc names it: memfd, POSIX, System V, anonymous.
_SHARED_PATHS = ("/memfd:", "/dev/shm/", "/SYSV", "/dev/zero")


def _options() -> argparse.Namespace:
    parser = flags.base_parser(__doc__)
    flags.add_device(parser)
    flags.add_sizes(parser, "4K,1M,256M")
    flags.add_mps(parser)
    options = parser.parse_args()
    if options.mps and options.device != "cuda":
        parser.error("--mps needs --device cuda")
    return options


def _driver() -> int:
    options = _options()
    if options.device == "cuda":
        job.require_gpu()
    with job.own_daemon():
        if status := job.run_ranks(options.ranks, mps=options.mps):
            return status
        notes = job.take_notes(options.ranks)
    shared, gpu = [], []
    for stage in notes[0]:
        views = [note[stage] for note in notes]
        # An object that several ranks map counts once.
        objects: dict[str, int] = {}
        for view in views:
            for name, size in view["mappings"].items():
                objects[name] = max(size, objects.get(name, 0))
        total = sum(objects.values())
        shared.append(_reading(f"shared, {stage}", total, _SHARED_LIMIT, views, "shared_bytes"))
        if options.device == "cuda":
            total = max(view["gpu"] for view in views)
            gpu.append(_reading(f"GPU, {stage}", total, _GPU_LIMIT, views, "device_bytes"))
    where = "cuda under MPS" if options.mps else options.device
    show_readings(f"Memory a rank on {where}; {options.ranks} ranks", shared + gpu, options.json)
    return 0


def _reading(name: str, total: int, limit: int, views: list[Any], counter: str) -> Reading:
    claimed = statistics.fmean(view["stats"][counter] for view in views) / _MIB
    return Reading(name, total / len(views) / _MIB, "MiB", limit, f"stats() says {claimed:.2f}")


def _shared_mappings() -> dict[str, int]:
    """The size of each shared memory object in this process, as far as it is mapped."""
    sizes: dict[str, int] = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, offset, device, inode, *path = line.split()
        if permissions.endswith("s") and path and path[0].startswith(_SHARED_PATHS):
            start, end = (int(address, 16) for address in span.split("-"))
            name = f"{device}:{inode}"
            sizes[name] = max(int(offset, 16) + end - start, sizes.get(name, 0))
    return sizes


def _rank() -> int:
    options = _options()
    arrays = Arrays(options.device)
    longest = max(options.sizes) // 4
    note: dict[str, Any] = {}
    # A communicator of its own holds the ranks still for each reading, and is in the baseline.
    with clique.init(timeout=60.0) as referee:
        data = host_data(referee.rank, referee.size, longest)
        buffer = arrays.new(data.advance(longest))

        def observe() -> tuple[dict[str, int], int]:
            referee.barrier()
            observed = _shared_mappings(), arrays.gpu_bytes_in_use()
            referee.barrier()
            return observed

        old_mappings, old_gpu = observe()
        with clique.init(timeout=60.0) as comm:

            def record(stage: str) -> None:
                mappings, gpu = observe()
                new = {name: size for name, size in mappings.items() if name not in old_mappings}
                stats = {key: comm.stats()[key] for key in ("shared_bytes", "device_bytes")}
                note[stage] = {"mappings": new, "gpu": gpu - old_gpu, "stats": stats}

            record("after init")
            # The strided message cannot be read in place, so it shows what staging holds.
            for size, stride in [*((size, 1) for size in options.sizes), (4 * longest, 2)]:
                x = buffer[: size // 4]
                for _ in range(_CALLS):
                    arrays.write(x, data.advance(len(x)))
                    comm.all_reduce(x[::stride])
                    arrays.finish(comm)
                if not np.array_equal(arrays.read(x)[::stride], data.expected(len(x))[::stride]):
                    raise SystemExit(f"rank {comm.rank}: wrong sum at {format_size(size)}")
                record(f"after {'every other element of ' * (stride > 1)}{format_size(size)}")
        job.leave_note(referee.rank, note)
    return 0


if __name__ == "__main__":
    job.main(_driver, _rank)

"""Sizes that the CUDA kernels are compiled with, and that planning must respect."""

import sys
from pathlib import Path

from clique_proto.layout import MAX_RANKS

PACK_BYTES = 16
THREADS = 512
PACKS = 2  # that a thread has in flight from each source
TILE_BYTES = THREADS * PACKS * PACK_BYTES
TRANSFER_TILE_BYTES = 2 * TILE_BYTES
MOST_THREADS = 1024  # in a block of a push
NORM_PACKS = 2  # for each thread of a norm that is a kernel of its own
BARRIER_THREADS = 2 * MAX_RANKS  # one for each rank, and spare warps to read the failure record
MAX_BLOCKS = 64  # of a kernel that spins
EXPORT_ROWS = 256  # for a rank's arrays
ALL_EXPORT_ROWS = EXPORT_ROWS + 32  # and for its staging
MAX_AXES = 32
GROUP = 128  # values that share LogFMT's metadata, or an E4M3 scale
CODEC_THREADS = 256  # in a block of the codec's and the experts' kernels
CODEC_TEAMS = CODEC_THREADS // 8  # groups that such a block works on at once
ENCODE_GROUPS = 4 * CODEC_TEAMS  # that a block of `encode` takes
DECODE_GROUPS = CODEC_THREADS

# Offsets in `Workspace` (comm.cuh).
EPOCHS_BYTES = 2 * 4 * MAX_BLOCKS
PROBE_OFFSET = EPOCHS_BYTES
OUTCOME_OFFSET = PROBE_OFFSET + 2 * 4 * MAX_RANKS + 8 + 3 * 4
TALLY_OFFSET = 2048
WORDS_BYTES = 4096  # all that comes before the flags
_TABLES_BYTES = -(-MAX_RANKS * 8 * 3 * (MAX_RANKS + 1) // WORDS_BYTES) * WORDS_BYTES
WORKSPACE_BYTES = WORDS_BYTES + _TABLES_BYTES + 2 * MAX_BLOCKS * (24 * MAX_RANKS + TILE_BYTES)


def inbox_bytes(push_blocks: int, size: int) -> int:
    """What follows `Workspace`: for each block, two of every peer's `Inbox` (inbox.cuh)."""
    return push_blocks * 2 * (size - 1) * (MOST_THREADS + MOST_THREADS // 32) * PACK_BYTES


def c_header() -> str:
    """These sizes as macros, for the kernels and the extension."""
    sizes = {name: size for name, size in globals().items() if name.isupper() and name[0] != "_"}
    return "#pragma once\n" + "".join(f"#define {name} {size}\n" for name, size in sizes.items())


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(c_header())

"""The control block's layout, defined once for Python, C++ and CUDA.

A control block is a `Header` and then one `RankBlock` for each rank. `c_header()` renders the same
definitions as C++; the build runs this file as a script, so it imports nothing of ours.
Any change here needs a new `VERSION`.
"""

import ctypes
import enum
import sys
from ctypes import c_char, c_uint8, c_uint16, c_uint32, c_uint64
from pathlib import Path
from typing import Any

VERSION = 6
MAX_RANKS = 64
ANY_RANK = 255  # as the peer of a recv
INLINE_BYTES = 2000
LOGGED_CALLS = 512
P2P_SLOTS = 4096  # GPU sends and receives that a rank can have under way
# Words that different parties write are kept this far apart: CPUs fetch cache lines in pairs.
_LINE = 128


class Collective(enum.IntEnum):
    REFUSED = 0
    INIT = 1
    BARRIER = 2
    ALL_REDUCE = 3
    REDUCE = 4
    BROADCAST = 5
    ALL_GATHER = 6
    REDUCE_SCATTER = 7
    ALL_TO_ALL = 8
    GATHER = 9
    SCATTER = 10
    SEND = 11
    RECV = 12
    EMPTY = 13
    FREE = 14
    SPLIT = 15
    SPLIT_STRIDED = 16
    DISPATCH = 17
    COMBINE = 18
    GROW = 19
    ALL_REDUCE_NORM = 20


class Device(enum.IntEnum):
    CPU = 0
    CUDA = 1


class DType(enum.IntEnum):
    NONE = 0
    BOOL = 1
    INT8 = 2
    UINT8 = 3
    INT16 = 4
    UINT16 = 5
    INT32 = 6
    UINT32 = 7
    INT64 = 8
    UINT64 = 9
    FLOAT16 = 10
    BFLOAT16 = 11
    FLOAT32 = 12
    FLOAT64 = 13
    COMPLEX64 = 14
    COMPLEX128 = 15
    OTHER = 16  # can be moved but not combined; the digest tells such types apart


class Op(enum.IntEnum):
    NONE = 0
    SUM = 1
    PROD = 2
    MIN = 3
    MAX = 4
    AVG = 5
    AND = 6
    OR = 7
    XOR = 8


class State(enum.IntEnum):
    ACTIVE = 0
    CLOSING = 1  # makes no more calls, but its GPU work may still run
    LEFT = 2
    DEAD = 3


class Failure(enum.IntEnum):
    NONE = 0
    LOST = 1
    TIMEOUT = 2
    MISMATCH = 3
    ABORTED = 4


class P2pPhase(enum.IntEnum):
    ABSENT = 0
    DECIDING = 1  # its kernel has started, and is finding out whether it is the later one
    WAITING = 2
    COPYING = 3


_Field = tuple[str, Any]


def _lines(*groups: list[_Field]) -> list[_Field]:
    """Lay out each group of fields on cache lines of its own."""
    fields: list[_Field] = []
    for index, group in enumerate(groups):
        used = ctypes.sizeof(type("Group", (ctypes.Structure,), {"_fields_": group}))
        assert used % 8 == 0, "a group must fill whole 64-bit words"
        fields += group
        if used % _LINE:
            fields.append((f"pad{index}", c_uint64 * (-used % _LINE // 8)))
    return fields


class Signature(ctypes.Structure):
    """What a rank says that it is doing. All ranks' signatures for a call must be equal."""

    _fields_ = (
        ("call", c_uint64),  # the call's number; for send and recv, the tag
        ("count", c_uint64),
        ("digest", c_uint64),  # of whatever else must agree
        # The shape of a row, where a call splits or joins them. For send and recv, how many of them
        # the rank has refused without knowing their peer or tag.
        ("row", c_uint64),
        ("collective", c_uint8),
        ("device", c_uint8),
        ("dtype", c_uint8),  # NONE in a send or recv that was refused
        ("op", c_uint8),
        ("root", c_uint8),  # for send and recv, the peer
        ("captured", c_uint8),
        ("codec", c_uint16),  # 0 for none; or 0x8000 and LogFMT-10's limit, as bfloat16
    )


class Slot(ctypes.Structure):
    """One step's message. The first 16 bytes of data share a cache line with their flag."""

    _fields_ = _lines(
        [
            ("step", c_uint64),  # released after everything else is written
            ("signature", Signature),
            ("data", c_uint8 * INLINE_BYTES),
        ]
    )


class Report(ctypes.Structure):
    """One party's account of a failure. It is written once, `kind` last."""

    _fields_ = (
        ("kind", c_uint32),
        ("reporter", c_uint32),
        ("ranks", c_uint64),  # the culprits, as a bit mask
        ("waited_ns", c_uint64),
        # GPU work knows only `call`, which holds the tag, and the `count` of bytes that a taker
        # expects in an all_to_all and that its giver sends.
        ("mine", Signature),
        ("theirs", Signature),
        ("text", c_char * 1024),
    )


class Gate(ctypes.Structure):
    """A stream waits until either half is set."""

    _fields_ = (("passed", c_uint32), ("forced", c_uint32))


class P2pSlot(ctypes.Structure):
    """A send or recv on the GPU: see `gpu/p2p_queue.h`. Each of the last five words counts once it
    has the message's serial number, so nobody clears them."""

    _fields_ = (
        ("signature", Signature),
        ("locator", c_uint64),  # of the array, for the peer
        ("next", c_uint32),  # 1 + the next unmatched slot in its `P2pQueues`
        ("by_descriptor", c_uint32),  # no kernel may wait for the peer to map the array
        ("link", c_uint64),  # the peer's serial number, times P2P_SLOTS, plus its slot; or 0
        ("state", c_uint64),  # the serial number, times 4, plus the `P2pPhase`
        ("launched", c_uint64),  # twice it; plus 1 if nothing before the kernel waits for a peer
        ("ended", c_uint64),  # this rank's kernel has
        ("awaited", c_uint64),  # a stream is at the gate
        ("done", c_uint64),  # the gate
        ("unpacked", c_uint64),  # from staging
    )


class P2pQueues(ctypes.Structure):
    """The unmatched receives and sends from one rank to another, each as 1 + a slot's index."""

    _fields_ = (("lock", c_uint64), ("first", c_uint32 * 2), ("last", c_uint32 * 2))


class P2pTable(ctypes.Structure):
    """One rank's, in the clique's arena."""

    _fields_ = (
        ("has_card", c_uint64),
        ("card", c_uint8 * 96),  # this and the next are for `_gpu/routes.py`
        ("verdicts", c_uint8 * MAX_RANKS),
        ("used", c_uint64),  # slots
        ("to", P2pQueues * MAX_RANKS),
        ("slots", P2pSlot * P2P_SLOTS),
    )


class Usage(ctypes.Structure):
    """For `clique status` alone."""

    _fields_ = (
        ("gpu", c_uint8 * 16),  # its UUID; all zero for none
        ("shared_bytes", c_uint64),
        ("device_bytes", c_uint64),
        ("symmetric_bytes", c_uint64),
        ("export_hits", c_uint64),
        ("export_misses", c_uint64),
    )


class Header(ctypes.Structure):
    _fields_ = _lines(
        [
            ("version", c_uint32),
            ("size", c_uint32),
            ("halt", c_uint32),  # set once some report is complete
            ("failure_report", c_uint32),  # 1 + the index of the report that all ranks go by
            ("survivors", c_uint64),  # a bit mask, once the daemon has formed the next clique
            ("newcomers", c_uint64),  # the vacant places for which a process waits, as a bit mask
        ],
        [("sleeping", c_uint32), ("unused", c_uint32)],  # the futex of waiting ranks
        [("rounds", c_uint64)],  # changes each time that ranks have met at the gates
        [("daemon_report", Report)],
    )


class RankBlock(ctypes.Structure):
    _fields_ = _lines(
        [("slots", Slot * 2)],
        [
            ("waiting_since_ns", c_uint64),  # CLOCK_MONOTONIC; 0 unless asleep in a call
            ("waiting_for", c_uint32),  # 1 + the peer of a send or recv that is asleep
            ("listening", c_uint32),  # the futex of this rank's sends and receives
            ("usage", Usage),
            ("awaited", c_uint64),  # the ranks that this one was waiting for, as a bit mask,
            ("awaited_ns", c_uint64),  # and when it last looked
        ],
        [
            ("state", c_uint32),
            ("acknowledged", c_uint32),  # saw the failure, and has no GPU work in flight
            ("refused", c_uint64),  # 1 + the last call that raised for its arguments
            ("timeout_ns", c_uint64),
            ("life", c_uint32),  # a robust futex: the kernel marks it when the rank dies
            ("awake_ms", c_uint32),  # for kernels: a clock that stops while the rank is suspended
            ("life_link", c_uint64),  # the next entry in the process's list of robust futexes
        ],
        [
            ("arrive", Gate),  # `passed` is the tag of the call that the stream waits in
            ("release", Gate),
            ("stuck", c_uint64),  # round and tag of a kernel that has spun for long
            # For `clique status` alone: a message whose gate this rank waits at, with its peer in
            # the lowest bits.
            ("p2p_wait", c_uint32),
            ("spun_ms", c_uint32),  # how long that kernel has spun, for `clique status` alone
            ("completed", c_uint64),  # the serial number of the last kernel to say that it is done
        ],
        [
            # What the stream tells rank 0 before it arrives at the gate: where its source and its
            # target are and, in an all_to_all, where each of their pieces ends.
            ("arrays", c_uint64 * 2),
            ("piece_ends", c_uint64 * MAX_RANKS * 2),
        ],
        [("host_report", Report), ("device_report", Report)],
        [
            ("logged", c_uint64),  # 1 + the last GPU call
            ("log", Signature * LOGGED_CALLS),  # the latest GPU calls, by their numbers
        ],
    )


def block_bytes(size: int) -> int:
    return rank_offset(size)


def rank_offset(rank: int) -> int:
    return ctypes.sizeof(Header) + rank * ctypes.sizeof(RankBlock)


def ranks_in(mask: int) -> tuple[int, ...]:
    return tuple(rank for rank in range(MAX_RANKS) if mask >> rank & 1)


_C_NAMES = {c_char: "char", c_uint8: "u8", c_uint16: "u16", c_uint32: "u32", c_uint64: "u64"}


def _c_field(name: str, kind: Any) -> str:
    if issubclass(kind, ctypes.Array):
        return _c_field(f"{name}[{kind._length_}]", kind._type_)
    return f"  {_C_NAMES.get(kind, kind.__name__)} {name};"


def c_header() -> str:
    """These definitions as a C++ header that needs no other header."""
    lines = ["#pragma once", "namespace clique {"]
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long long")):
        lines += [f"using u{bits} = unsigned {name};", f"using i{bits} = signed {name};"]
    lines += [f"constexpr u32 kMaxRanks = {MAX_RANKS}, kAnyRank = {ANY_RANK};"]
    lines += [f"constexpr u32 kInlineBytes = {INLINE_BYTES}, kLoggedCalls = {LOGGED_CALLS};"]
    lines += [f"constexpr u32 kP2pSlots = {P2P_SLOTS};"]
    for codes in (Collective, Device, DType, Op, State, Failure, P2pPhase):
        members = ", ".join(f"{code.name} = {code.value}" for code in codes)
        lines += [f"namespace {codes.__name__} {{ enum : u8 {{ {members} }}; }}"]
    p2p = (P2pSlot, P2pQueues, P2pTable)
    for struct in (Signature, Slot, Report, Gate, *p2p, Usage, Header, RankBlock):
        name = struct.__name__
        lines += [f"struct {name} {{", *(_c_field(*field[:2]) for field in struct._fields_), "};"]
        lines += [f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});"]
    return "\n".join([*lines, "}", ""])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(c_header())

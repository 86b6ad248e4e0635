"""What the kernels that do not spin do with their arguments (`cuda/arguments.cuh`), in NumPy."""

import ctypes
import itertools
import threading
import time
from ctypes import c_int64, c_uint8, c_uint16, c_uint32, c_uint64

import numpy as np

import reference
from clique_kernels import shapes
from clique_proto.layout import (
    MAX_RANKS,
    P2P_SLOTS,
    Device,
    Failure,
    Header,
    P2pPhase,
    P2pSlot,
    RankBlock,
    rank_offset,
    ranks_in,
)


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def words(kind, names):
    return dict.fromkeys(names.split(), kind)


def memory(address, nbytes):
    return np.frombuffer((c_uint8 * nbytes).from_address(address), np.uint8)


Progress = struct(**words(c_uint32, "stop reporting blocks_done begun abandoned completed"))


class DeviceComm(
    struct(
        **words(c_uint64, "control workspaces stride"),
        **words(c_uint32, "rank size seq one_gpu tag unused"),
    )
):
    def header(self):
        return Header.from_address(self.control)

    def block(self, rank):
        return RankBlock.from_address(self.control + rank_offset(rank))

    def progress(self):
        own = self.workspaces + self.rank * self.stride
        return Progress.from_address(own + shapes.OUTCOME_OFFSET - Progress.begun.offset)

    def halted(self):
        self.progress().stop |= self.header().halt
        return self.progress().stop

    def fail(self, kind, culprit, theirs=0, reporter=0, counts=(0, 0), text=b""):
        if not self.halted():
            report = self.block(self.rank).device_report
            report.reporter, report.ranks, report.text = reporter, 1 << culprit, text
            report.mine.call, report.theirs.call = self.tag, theirs
            report.mine.count, report.theirs.count = counts
            report.mine.device = report.theirs.device = Device.CUDA
            report.kind, self.header().halt = kind, 1


BarrierCall = struct(comm=DeviceComm, peers=c_uint64, serial=c_uint64)
Range = struct(first=c_uint16, count=c_uint16)
Moves = struct(
    comm=DeviceComm,
    **words(c_uint64, "answers serial bytes at_gates"),
    **words(c_uint32, "is_met spins"),
    **words(Range, "sources targets pieces"),
    **words(c_uint16, "givers takers skipped exchanges"),
    rows=struct(arrays=c_uint64 * 2, start=c_uint64) * (MAX_RANKS + 1),
)
IS_ADDRESS, GENERATION, ROW = 1 << 63, 1 << 48, 1 << 39
CANNOT_MAP, LEAST_ADDRESS = 1, 1 << 24
_tables = {}  # what `gate_check` leaves for `move`, by workspace
Strided = struct(
    **words(c_uint64, "array packed start count"),
    **words(c_uint32, "unit unpack"),
    axis_count=c_uint64,
    axes=struct(length=c_uint64, stride=c_int64) * shapes.MAX_AXES,
)


def resolve(call, owner, locator, importer=0):
    if locator & IS_ADDRESS:
        return locator - IS_ADDRESS
    row = (importer * call.comm.size + owner) * shapes.ALL_EXPORT_ROWS + locator % GENERATION // ROW
    answer = c_uint64.from_address(call.answers + 8 * row)
    while not call.comm.halted():
        generation, value = divmod(answer.value, GENERATION)
        if generation == locator // GENERATION and value >= LEAST_ADDRESS:
            return value + locator % ROW
        if generation == locator // GENERATION and value == CANNOT_MAP:
            call.comm.fail(Failure.ABORTED, 0, text=b"the driver would not map")
        time.sleep(2e-4)
    return 0


def tabulate(call):
    comm, ranks = call.comm, range(call.comm.size)
    sources, targets = (
        [
            resolve(call, r, comm.block(r).arrays[side] if r else call.rows[0].arrays[side])
            for r in ranks
        ]
        for side in (0, 1)
    )
    if not call.exchanges:
        return [(sources, targets, [row.start for row in call.rows])]
    sent, taken = ([[0, *comm.block(r).piece_ends[side]] for r in ranks] for side in (0, 1))
    for giver, taker in itertools.product(ranks, ranks):
        counts = np.diff(taken[taker])[giver], np.diff(sent[giver])[taker]
        if counts[0] != counts[1]:
            comm.fail(Failure.MISMATCH, giver, comm.tag, taker, counts)
    return [([sources[g] + sent[g][t] for g in ranks], [targets[t]], taken[t]) for t in ranks]


def gate_check(call):
    comm, progress = call.comm, call.comm.progress()
    for rank in range(1, comm.size if call.at_gates else 0):
        if (theirs := comm.block(rank).arrive.passed) != comm.tag and not comm.halted():
            time.sleep(0.1)  # the watchdog's head start
            comm.fail(Failure.MISMATCH, rank, theirs)
    if call.pieces.count and not comm.halted():
        _tables[comm.workspaces] = tabulate(call)
    if comm.halted():
        progress.abandoned = progress.abandoned or comm.seq
    else:
        progress.begun = comm.seq


def gate_release(call):
    comm = call.comm
    # First, since a thread takes far longer than a kernel to get from the gates to this.
    if not comm.halted():
        comm.progress().completed = comm.seq
    for rank in range(comm.size):
        comm.block(rank).arrive.passed = 0
    comm.header().rounds = time.monotonic_ns()
    for rank in ranks_in(call.peers):
        comm.block(rank).release.passed = 1
    if call.serial:
        comm.block(comm.rank).completed = call.serial


def move(dtype, op, call):
    assert not (call.spins or call.serial), "only ranks that spin ask for these"
    comm, progress = call.comm, call.comm.progress()
    if comm.halted():
        progress.abandoned = progress.abandoned or comm.seq
        return
    pieces = range(call.pieces.first, call.pieces.first + call.pieces.count)
    for (sources, targets, starts), piece in itertools.product(
        _tables.pop(comm.workspaces), pieces
    ):
        start, nbytes = starts[piece], starts[piece + 1] - starts[piece]
        if call.exchanges:
            ends = [sources[piece]], [targets[0] + start]
        else:
            ends = (
                addresses(sources, call.sources, piece, start, None),
                addresses(targets, call.targets, piece, start, call.skipped),
            )
        assert tuple(map(len, ends)) == (call.givers, call.takers)
        if nbytes:
            total = reference.reduce([memory(at, nbytes).view(dtype) for at in ends[0]], op)
            for at in ends[1]:
                memory(at, nbytes).view(dtype)[:] = total


def addresses(arrays, ranks, piece, start, skipped):
    if not ranks.count:
        return [arrays[piece]]
    return [
        arrays[r] + start for r in range(ranks.first, ranks.first + ranks.count) if r != skipped
    ]


Transfer = struct(
    comm=DeviceComm,
    **words(c_uint64, "answers own peers_slots scratch array bytes serial"),
    peer=c_uint32,
    **words(c_uint16, "sends captured"),
)


def transfer(call):
    own, comm = P2pSlot.from_address(call.own), call.comm
    if call.captured:
        if comm.halted():
            own.ended = call.serial
            return
        own.awaited = own.done = own.unpacked = 0

    def enter(phase):
        own.state = 4 * call.serial + phase
        with threading.Lock():  # a fence
            pass

    def their_phase():
        theirs, phase = divmod(partner.state, 4)
        return phase if theirs == serial else P2pPhase.ABSENT

    enter(P2pPhase.DECIDING)
    serial, index = divmod(own.link, P2P_SLOTS)
    partner = P2pSlot.from_address(call.peers_slots + index * ctypes.sizeof(P2pSlot))
    address = None
    if serial and not comm.halted() and their_phase() != P2pPhase.ABSENT:
        if not call.sends:
            enter(P2pPhase.COPYING)
        while (phase := their_phase()) == P2pPhase.DECIDING and not comm.halted():
            time.sleep(1e-4)
        if phase == P2pPhase.WAITING:
            enter(P2pPhase.COPYING)
            address = resolve(call, call.peer, partner.locator, comm.rank)
    if address is None or (call.bytes and not address):
        enter(P2pPhase.WAITING)
    else:
        ctypes.memmove(*(call.array, address)[:: 1 - 2 * call.sends], call.bytes)
        partner.state, own.state = 4 * serial, 4 * call.serial
        partner.done, own.done = serial, call.serial
    own.ended = call.serial


def strided(call):
    axes = call.axes[: call.axis_count][::-1]
    shape, strides = [axis.length for axis in axes], [axis.stride for axis in axes]
    unit = np.dtype(f"V{call.unit}")
    first = memory(call.array, call.unit).view(unit)
    units = np.lib.stride_tricks.as_strided(first, shape, strides).flat
    packed = memory(call.packed, call.count * call.unit).view(unit)
    if call.unpack:
        units[call.start : call.start + call.count] = packed
    else:
        packed[:] = units[call.start : call.start + call.count]


COMMON = {
    "gate_check": (Moves, gate_check),
    "gate_release": (BarrierCall, gate_release),
    "transfer": (Transfer, transfer),
    "strided": (Strided, strided),
}

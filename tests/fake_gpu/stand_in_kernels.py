"""What the kernels that do not spin do with their arguments (`cuda/arguments.cuh`), in NumPy."""

import ctypes
import time
from ctypes import c_int64, c_uint8, c_uint16, c_uint32, c_uint64

import numpy as np

import reference
from clique_kernels import shapes
from clique_proto.layout import Device, Failure, Header, RankBlock, rank_offset, ranks_in


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def words(kind, names):
    return dict.fromkeys(names.split(), kind)


def memory(address, nbytes):
    return np.frombuffer((c_uint8 * nbytes).from_address(address), np.uint8)


Progress = struct(**words(c_uint32, "stop reporting blocks_done begun abandoned completed"))


class Meeting(
    struct(
        **words(c_uint64, "control workspaces stride"),
        **words(c_uint32, "rank size ticket one_gpu"),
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


Attendance = struct(meeting=Meeting, at_gates=c_uint64)
Move = struct(bytes=c_uint64, **words(c_uint16, "first sources targets aligned"))
Moves = struct(
    meeting=Meeting,
    **words(c_uint32, "count then_meet"),
    moves=Move * shapes.MAX_MOVES,
    pointers=c_uint64 * shapes.MAX_POINTERS,
    serial=c_uint64,
)
Strided = struct(
    **words(c_uint64, "array packed start count"),
    **words(c_uint32, "unit unpack"),
    axis_count=c_uint64,
    axes=struct(length=c_uint64, stride=c_int64) * shapes.MAX_AXES,
)


def admit(call):
    meeting, progress = call.meeting, call.meeting.progress()
    for rank in range(meeting.size if call.at_gates else 0):
        theirs = meeting.block(rank).arrive.passed
        if theirs != meeting.ticket and not meeting.halted():
            report = meeting.block(meeting.rank).device_report
            report.reporter, report.ranks = meeting.rank, 1 << rank
            report.mine.call, report.theirs.call = meeting.ticket, theirs
            report.mine.device = report.theirs.device = Device.CUDA
            report.kind, meeting.header().halt = Failure.MISMATCH, 1
    if meeting.halted():
        progress.abandoned = progress.abandoned or meeting.ticket
    else:
        progress.begun = meeting.ticket


def dismiss(call):
    meeting = call.meeting
    # First, since a thread takes far longer than a kernel to get from the gates to this.
    if not meeting.halted():
        meeting.progress().completed = meeting.ticket
    for rank in range(meeting.size):
        meeting.block(rank).arrive.passed = 0
    meeting.header().rounds = time.monotonic_ns()
    for rank in ranks_in(call.at_gates):
        meeting.block(rank).release.passed = 1


def move(dtype, op, call):
    assert not (call.then_meet or call.serial), "only ranks that spin ask for these"
    if call.meeting.progress().stop:
        return
    for each in call.moves[: call.count]:
        pointers = call.pointers[each.first :][: each.sources + each.targets]
        ends = [memory(pointer, each.bytes).view(dtype) for pointer in pointers]
        total = reference.reduce(ends[: each.sources], op)
        for target in ends[each.sources :]:
            target[:] = total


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
    "admit": (Attendance, admit),
    "dismiss": (Attendance, dismiss),
    "strided": (Strided, strided),
}

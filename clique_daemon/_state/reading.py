"""What a control block says about its ranks: their calls, and who waits for whom.

Ranks write while this reads, and may write anything. So no value is trusted as an index or a
code, and the result is for people to look at: nothing is decided by it.
"""

import enum
import uuid
from collections.abc import Container, Iterable, Sequence

from clique_proto import layout
from clique_proto.layout import Collective, Device, DType, Failure, Op, RankBlock, Report, Signature
from clique_proto.lease import printable
from clique_proto.v1.status_pb2 import RankStatus

_STATES = {
    layout.State.ACTIVE.value: RankStatus.ACTIVE,
    layout.State.CLOSING.value: RankStatus.CLOSING,
    layout.State.LEFT.value: RankStatus.LEFT,
    layout.State.DEAD.value: RankStatus.DEAD,
}


def read_ranks(
    blocks: Sequence[RankBlock], spinning: Container[int], now_ns: int
) -> list[RankStatus]:
    """The block has no clock for waits at gates, so their `waiting_seconds` is left at 0."""
    slots = [max(block.slots, key=lambda slot: slot.step) for block in blocks]
    steps = [slot.step for slot in slots]
    not_at_gate = [rank for rank, block in enumerate(blocks) if not block.arrive.passed]
    spins = [block.stuck for block in blocks]
    ranks = []
    for rank, (block, slot) in enumerate(zip(blocks, slots, strict=True)):
        usage = block.usage
        status = RankStatus(
            rank=rank,
            state=_STATES.get(block.state, RankStatus.STATE_UNSPECIFIED),
            gpu=f"GPU-{uuid.UUID(bytes=bytes(usage.gpu))}" if any(usage.gpu) else "",
            call=_last_call(block, slot),
            step=slot.step,
            shared_bytes=usage.shared_bytes,
            device_bytes=usage.device_bytes,
            symmetric_bytes=usage.symmetric_bytes,
            export_hits=usage.export_hits,
            export_misses=usage.export_misses,
        )
        waited_for: list[int] = []
        if block.state >= layout.State.LEFT:
            pass
        elif block.waiting_since_ns:
            status.waiting_seconds = max(now_ns - block.waiting_since_ns, 0) / 1e9
            if block.waiting_for:
                status.wait, waited_for = RankStatus.HOST_TRANSFER, [block.waiting_for - 1]
            else:
                status.wait = RankStatus.HOST
                waited_for = [peer for peer, step in enumerate(steps) if step < slot.step] or [
                    peer for peer, each in enumerate(blocks) if each.logged < block.logged
                ]
        elif block.arrive.passed:
            # With everybody there, it is rank 0 that has not queued the work.
            status.wait, waited_for = RankStatus.GPU, not_at_gate or [0]
        elif block.p2p_wait:
            status.wait, waited_for = RankStatus.GPU_TRANSFER, [block.p2p_wait % layout.MAX_RANKS]
        elif rank in spinning:
            status.wait, status.waiting_seconds = RankStatus.GPU_KERNEL, block.spun_ms / 1e3
            waited_for = [peer for peer, spin in enumerate(spins) if spin != block.stuck]
        status.waiting_for.extend(p for p in waited_for if p != rank and p < len(blocks))
        ranks.append(status)
    return ranks


def _last_call(block: RankBlock, slot: layout.Slot) -> str:
    """GPU calls take no step."""
    if block.logged > slot.signature.call:
        return describe(block.log[(block.logged - 1) % layout.LOGGED_CALLS])
    return describe(slot.signature) if slot.step else ""


def holding_up(ranks: Sequence[RankStatus]) -> list[int]:
    """The ranks at the end of the chains of waits; in a deadlock, all that are waited for."""
    wanted = sorted({peer for rank in ranks for peer in rank.waiting_for})
    return [peer for peer in wanted if not ranks[peer].waiting_for] or wanted


def describe(call: Signature) -> str:
    if not call.collective:
        return "a GPU call" if call.device == Device.CUDA else f"#{call.call} (refused)"
    details = [f"{call.count} x {_name(DType, call.dtype)}"] if call.dtype else []
    details += [_name(Op, call.op)] if call.op else []
    details += [_name(Device, call.device)] if call.device else []
    return f"#{call.call} {_name(Collective, call.collective)}({', '.join(details)})"


def culprits(report: Report, size: int) -> tuple[int, ...]:
    return tuple(rank for rank in layout.ranks_in(report.ranks) if rank < size)


def describe_failure(report: Report, size: int) -> str:
    who = name_ranks(culprits(report, size))
    if report.kind == Failure.LOST:
        return f"{who} died or left early"
    if report.kind == Failure.TIMEOUT:
        return f"{who} did not arrive at {describe(report.mine)} in {report.waited_ns / 1e9:.3g} s"
    if report.kind == Failure.MISMATCH:
        mine, theirs = describe(report.mine), describe(report.theirs)
        return f"rank {report.reporter} made {mine}, but {who} made {theirs}"
    if report.kind == Failure.ABORTED:
        return f"{who} aborted: {printable(report.text)}"
    return "its control block has been overwritten"


def name_ranks(ranks: Iterable[int], noun: str = "rank") -> str:
    numbers = [str(rank) for rank in ranks]
    return f"{noun}{'s' * (len(numbers) != 1)} {', '.join(numbers)}" if numbers else f"no {noun}"


def _name(codes: type[enum.IntEnum], value: int) -> str:
    try:
        return codes(value).name.lower()
    except ValueError:
        return "?"

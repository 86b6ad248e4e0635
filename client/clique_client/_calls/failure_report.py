"""Turns the control block's failure report into the exception that every rank raises."""

import struct
from collections.abc import Callable, Sequence

from clique_client._calls import codec_options
from clique_client._core.errors import (
    AbortedError,
    CliqueError,
    CollectiveTimeoutError,
    MismatchError,
    PeerLostError,
)
from clique_proto.layout import (
    ANY_RANK,
    Collective,
    Device,
    DType,
    Failure,
    Op,
    Report,
    Signature,
    ranks_in,
)

SEQ_BIT = 1 << 31


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(map(str, ranks))}"


def describe(call: Signature) -> str:
    if call.collective == Collective.REFUSED:
        return f"call {call.call}, which it refused for its arguments"
    name, details = Collective(call.collective).name.lower(), []
    if name in ("send", "recv") and not call.dtype:
        return f"{name}(peer {call.root}, tag {call.call}), which it refused for its arguments"
    if call.dtype:
        kind = "another type" if call.dtype == DType.OTHER else DType(call.dtype).name.lower()
        details.append(kind if name == "all_to_all" else f"{call.count} x {kind}")
    if name == "all_reduce_norm":
        eps, offset = struct.unpack("2f", call.digest.to_bytes(8, "little"))
        details += [f"hidden {call.row}", f"eps {eps:.7g}", f"weight_offset {offset:.7g}"]
        details += ["fp8"] * call.root
    elif call.row and name not in ("send", "recv", "dispatch", "combine"):
        details.append(f"rows of {_row_shape(call.row)}")
    if call.op:
        details.append(Op(call.op).name.lower())
    if name in ("reduce", "broadcast", "gather", "scatter"):
        details.append(f"root {call.root}")
    if name in ("send", "recv"):
        peer = "any peer" if call.root == ANY_RANK else f"peer {call.root}"
        details.append(f"{peer}, tag {call.call}")
    if name == "free":
        details.append(f"the memory from call {call.digest}")
    elif name in ("dispatch", "combine"):
        experts, max_tokens = call.digest >> 40, call.digest >> 16 & 0xFFFFFF
        details.append(f"{experts} experts, max_tokens {max_tokens}, top_k {call.digest & 0xFFFF}")
        if call.root:
            details.append("fp8")
        if call.row:
            whose = "exchange" if name == "dispatch" else "dispatch"
            details.append(f"the {whose} of call {call.row % SEQ_BIT}")
    elif call.digest and not call.codec and name != "all_reduce_norm":
        details.append(f"uneven counts or a type with digest {call.digest:016x}")
    if call.codec:
        details.append(codec_options.describe(call.codec))
    details.append(Device(call.device).name.lower())
    if call.captured:
        details.append("in a graph")
    text = f"{name}({', '.join(details)})"
    if name not in ("send", "recv"):
        return f"call {call.call}, {text}"
    return text + f" after {call.row} that it refused for a peer or tag" * bool(call.row)


def _row_shape(code: int) -> str:
    """The reverse of `row_code` in rows.h."""
    if code >> 63:
        return f"a shape with digest {code:016x}"
    lengths, length, shift = [], 0, 0
    for byte in code.to_bytes(8, "little").rstrip(b"\0"):
        length, shift = length | byte % 128 << shift, shift + 7
        if byte < 128:
            lengths.append(length - 1)
            length = shift = 0
    return f"shape {tuple(lengths)}"


def to_error(report: Report, by_tag: Callable[[int], Signature | None]) -> CliqueError:
    """`by_tag` looks up the calls that a report from GPU work knows only by their tags."""

    def is_from_gpu(signature: Signature) -> bool:
        return bool(signature.device == Device.CUDA and not signature.collective)

    def call(signature: Signature) -> str:
        known = by_tag(signature.call) if is_from_gpu(signature) else signature
        return describe(known) if known else "a GPU call that is no longer on record"

    culprits = ranks_in(report.ranks)
    who = name_ranks(culprits)
    if report.kind == Failure.LOST and (report.mine.collective or report.mine.device):
        return PeerLostError(f"{who} left the clique before {call(report.mine)}", culprits)
    if report.kind == Failure.LOST:
        return PeerLostError(f"{who} died, or exited without closing", culprits)
    if report.kind == Failure.TIMEOUT:
        note = f"; {report.text.decode(errors='replace')}" if report.text else ""
        message = report.mine.collective in (Collective.SEND, Collective.RECV)
        verb = (
            "held up"
            if message and report.mine.root not in (ANY_RANK, *culprits)
            else "did not arrive at"
        )
        return CollectiveTimeoutError(
            f"{who} {verb} {call(report.mine)}: "
            f"rank {report.reporter} waited {report.waited_ns / 1e9:.3g} s{note}",
            culprits,
        )
    if report.kind == Failure.MISMATCH and report.text:
        return MismatchError(f"in {call(report.mine)}, {report.text.decode(errors='replace')}")
    if report.kind == Failure.MISMATCH and is_from_gpu(report.mine):
        mine, theirs, taker = report.mine, report.theirs, f"rank {report.reporter}"
        if mine.call == theirs.call:
            return MismatchError(
                f"in {call(mine)}, {who} sends {taker} {theirs.count} B, "
                f"but {taker} expects {mine.count} B"
            )
        return MismatchError(
            f"the GPU of {taker} got to {call(mine)}, but that of {who} to {call(theirs)}; "
            "all ranks must launch their calls and replays in one order"
        )
    if report.kind == Failure.MISMATCH:
        return MismatchError(
            f"rank {report.reporter} made {call(report.mine)}, but {who} made {call(report.theirs)}"
        )
    if report.kind == Failure.ABORTED:
        return AbortedError(f"{who} aborted the clique: {report.text.decode(errors='replace')}")
    return AbortedError("the clique's control block has been overwritten")

"""The collectives that can be compared, and what a size means for each."""

from collections.abc import Callable

BFLOAT16 = "all_reduce_bf16"
ALL_REDUCES = ("all_reduce", BFLOAT16)
COLLECTIVES = (
    *ALL_REDUCES,
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "sendrecv",
)
ROOT = 0


def lengths(collective: str, count: int, size: int) -> tuple[int, int]:
    """The elements of a rank's input and output. As in nccl-tests, `count` is the longer."""
    piece = count // size
    match collective:
        case "all_gather" | "gather":
            return piece, piece * size
        case "reduce_scatter" | "scatter":
            return piece * size, piece
        case "all_to_all":
            return piece * size, piece * size
    return count, count


def traffic(collective: str, count: int, size: int) -> int:
    """The elements that all ranks together must read and write, each once."""
    given, taken = lengths(collective, count, size)
    readers = 1 if collective in ("broadcast", "scatter") else size
    writers = {"reduce": 1, "gather": 1, "broadcast": size - 1}.get(collective, size)
    return readers * given + writers * taken


def partner(rank: int, size: int) -> int | None:
    """With whom a rank plays ping-pong. The last of an odd number has nobody."""
    return rank ^ 1 if rank ^ 1 < size else None


def ping_pong(
    rank: int, size: int, send: Callable[[int], object], recv: Callable[[int], object]
) -> Callable[[], None]:
    """One round trip, which the even rank of each pair starts. The two functions take the peer."""
    peer = partner(rank, size)
    first, second = (recv, send) if rank % 2 else (send, recv)

    def call() -> None:
        if peer is not None:
            first(peer)
            second(peer)

    return call

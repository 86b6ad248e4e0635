import builtins
import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from mmap import mmap
from typing import Any

class Halted(Exception):
    """The clique has failed, or this rank has closed."""

RAISE_FLAG: int
"""The address of a C function that stores 1, with release order, in the word it is given."""

RING_HEADER_BYTES: int

TRANSFER_SCRATCH_BYTES: int

def set_glue(module: object, /) -> None: ...
def register_name(dtype_or_op: object, code: int, itemsize: int, /) -> None:
    """Have calls recognise a type of NumPy's or torch's, by identity, or an op's name."""

def register_array_type(
    kind: type,
    is_tensor: bool,
    allocate: Callable[[Any, tuple[int, ...]], Any],
    current_stream: Callable[[int], int],
    /,
) -> None:
    """Have calls read contiguous tensors or CuPy arrays of this very type without a `View`."""

def can_reduce(dtype: int, op: int, /) -> bool: ...
def read_integer(name: str, value: object, /) -> int: ...
def read_rank(name: str, value: object, size: int, /) -> int: ...
def read_tag(value: object, /) -> int: ...
def read_lengths(name: str, values: object, /) -> list[int]: ...
def seq(call: int, /) -> int:
    """What GPU work knows of its call's number. Never 0, which is an empty flag."""

def share(
    collective: int, root: int, lengths: Sequence[int], rank: int, workers: int, /
) -> list[tuple[int, int, int, int]]:
    """A rank's pieces of a GPU call: the start, the end, and how many sources and targets."""

def pack_move(
    comm: bytes, sources: Sequence[int], targets: Sequence[int], nbytes: int, /
) -> bytes: ...
def pack_strided(
    array: int,
    axes: Sequence[tuple[int, int]],
    start: int,
    nbytes: int,
    packed: int,
    unpack: bool,
    /,
) -> tuple[int, bytes]:
    """The kernel's grid and its argument."""

def row_code(lengths: Sequence[int], /) -> int:
    """The shape of a row, as a signature has it."""

def awake_seconds() -> float:
    """The clock of timeouts, which leaves out the time that the process was suspended. Unless the
    process has a rank, whoever waits must read it every 50 ms."""

def submissions() -> int:
    """A count that grows whenever this thread takes a call's number or starts a message."""

def count_submission() -> None:
    """For a call that is numbered elsewhere."""

def last_number() -> int:
    """The number that this thread took last."""

def fail_at_exit() -> None:
    """Turn an exit status of 0 into 1."""

def try_threads(count: int, /) -> None:
    """Raises OSError unless the process can have this many more at once."""

def forget_watchdog() -> None:
    """In a forked child, once every `Member` has been disowned."""

def any_torn() -> bool: ...
def add_torn(start: int, end: int, /) -> bytes:
    """Note a range of addresses that a failed call has torn. Returns the mark to fill it with."""

def find_torn(start: int, end: int, /) -> list[tuple[int, int, int, bytes]]:
    """The torn ranges that overlap this one: start, end, where the mark starts, and the mark."""

def forget_torn(origin: int, start: int, end: int, /) -> None: ...
def instruction_sets() -> list[str]:
    """The sets of vector loops that this CPU runs. Calls use the first."""

def read_process(pid: int, address: int, nbytes: int, /) -> bytes:
    """Nothing if the system does not allow it."""

def reduce_with(
    instruction_set: str, dtype: int, op: int, sources: Sequence[int], target: int, nbytes: int, /
) -> None:
    """Run one vector loop on these addresses."""

def normalize_with(instruction_set: str, dtype: int, rows: bytes, /) -> None:
    """Likewise for the norm, given a `NormRows`."""

def encode(instruction_set: str, values: int, count: int, codec: int, wire: int, /) -> int:
    """Write a LogFMT-10 message, and return its length. The set "" is the fastest."""

def measure(wire: int, count: int, codec: int, /) -> int:
    """The length that a message's metadata gives it."""

def decode(instruction_set: str, wire: int, count: int, codec: int, floats: int, /) -> None:
    """The message must be as long as `measure` says."""

def find_fault(dispatch: bytes, /) -> str:
    """What is wrong with the ids, if anything. This and the next four take a struct of
    `exchange.cuh`."""

def post_tokens(dispatch: bytes, /) -> None:
    """Put this rank's tokens and ids in its buffer."""

def collect(dispatch: bytes, /) -> None:
    """Fetch from all buffers the tokens for this rank's experts."""

def post_answers(combine: bytes, tally: Tally, /) -> None:
    """Put the experts' outputs in the buffers of the ranks whose tokens they answer."""

def weigh(combine: bytes, /) -> None:
    """Add up the answers in this rank's buffer. The weights must be float32."""

class Tally:
    """What a rank has encoded of its own data."""

    @property
    def bytes(self) -> int: ...
    @property
    def groups(self) -> int: ...
    @property
    def cast_groups(self) -> int: ...
    def add(self, count: int, message_bytes: int, /) -> None: ...

class Member:
    """A rank's place in a clique.

    A call is `take`, then either `skip`, or `begin`, any steps, and `finish`.
    """

    @property
    def tally(self) -> Tally: ...
    @property
    def host_bytes(self) -> int: ...
    @property
    def messages(self) -> int: ...
    @property
    def symmetric_calls(self) -> int: ...
    @property
    def tore(self) -> bool:
        """Whether a call on the host failed after it had begun to overwrite its input."""
    def __init__(self, control: mmap, rank: int, size: int, first_count: int, /) -> None: ...
    def configure(
        self, arena: mmap, one_shot_bytes: int, slice_bytes: int, ring_bytes: int, spins: int, /
    ) -> None:
        """Give the arena: every rank's two boxes, and then every pair's ring."""
    def read_directly(self, from_bytes: int, pids: Sequence[int], /) -> None:
        """From now on, peers read a scatter's array of this length or more themselves."""
    def take(self) -> int:
        """The next call's number."""
    def skip(self, call: int, /) -> None:
        """Refuse a call without waiting. A peer that makes it gets a mismatch."""
    def begin(self, signature: bytes, /) -> None:
        """Wait for the call's turn, and set the signature that its steps carry."""
    def signature(self) -> bytes:
        """That of the current call."""
    def finish(self, call: int, /) -> None: ...
    def exchange(self, message: bytes, /) -> bytes:
        """One step: all ranks' messages, which must be of one length, joined in rank order."""
    def run(
        self,
        source: int,
        target: int,
        sends: Sequence[int],
        receives: Sequence[int],
        scratch: bool,
        /,
    ) -> None:
        """The current call on contiguous host memory. The lengths are those of a `Call`. If it
        fails half-way it marks an input that it has torn, unless the target is `scratch`."""
    def transfer(self, signature: bytes, address: int, nbytes: int, /) -> None:
        """Send or receive, and wait. These take no number."""
    def post(self, signature: bytes, address: int, nbytes: int, /) -> int:
        """Start to send or receive. The memory must last until `collect` returns the number."""
    def collect(self) -> list[int]:
        """Move data for a moment, and return the posted transfers that have finished."""
    def check_wait(self, call: bytes, waited_ns: int, /) -> None:
        """Call often while waiting for a posted transfer. Past the timeout it fails the clique."""
    def take_sender(self, number: int, /) -> int:
        """Once, for a receive from `ANY_RANK` that has finished."""
    def probe(self, tag: int, /) -> int:
        """A rank whose message with this tag has begun to arrive and has no receive; or -1."""
    def matched(self, peer: int, /) -> bool:
        """Whether the peer has matched any of the posted transfers with it."""
    def refuse_unaddressed(self) -> None:
        """Count a refused send or recv whose peer or tag is not known."""
    def start_exit(self) -> None:
        """From now on, a call that no peer matches soon raises `Halted`."""
    def exit_grace_is_over(self, waited_ns: int, /) -> bool: ...
    def add_region(self, region: int, base: int, stride: int, /) -> None:
        """Let reductions work in place on symmetric memory. Part of a call, as is dropping it."""
    def drop_region(self, region: int, /) -> None: ...
    def fail(self, kind: int, culprits: int, signature: bytes, text: str, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def disown(self) -> None:
        """In a forked child: forget the parent's watchdog."""
    def halted(self) -> bool: ...
    def idle(self) -> bool:
        """Whether every call that has a number has finished, or after a failure, none runs."""
    def next_call(self) -> int: ...
    def failure_report(self) -> bytes | None:
        """The `Report` of the clique's failure, the same on every rank."""
    def state(self, rank: int, /) -> int: ...
    def advance_state(self, state: int, /) -> None: ...
    def set_timeout(self, nanoseconds: int, /) -> None: ...
    def acknowledge(self) -> None: ...
    def all_acknowledged(self) -> bool:
        """Whether every rank has acknowledged the failure, left or died."""
    def watch(self, processes: Sequence[int], pidfds: dict[int, int], /) -> None:
        """Give the rank to the process's watchdog. The pidfds, by rank, are borrowed."""
    def watch_device(self) -> None: ...
    def stop_watching(self) -> None: ...

class Marker:
    """A point in a stream."""

    def hold(self, stream: int, /) -> None:
        """Make another stream wait for it."""
    def done(self) -> bool: ...

class Streams:
    """The driver calls that are made often. `mark` and `hold` select the device themselves."""

    def __init__(self, entry_points: bytes, error_type: type[Exception], /) -> None: ...
    def count_markers_in(self, words: int, count: int, /) -> None:
        """Give it zeroed 32-bit words of pinned memory, for good: see `gpu/markers.h`."""
    def selected(self) -> AbstractContextManager[None]: ...
    def mark(self, stream: int, /) -> Marker: ...
    def done(self, event: int, /) -> bool: ...
    def write_word(self, stream: int, address: int, value: int, /) -> None: ...
    def wait_for_any_bit(self, stream: int, address: int, /) -> None: ...
    def launch(
        self, function: int, blocks: int, threads: int, argument: bytes, stream: int, /
    ) -> None: ...

class InflightOps:
    """The eager GPU calls that may still be running. Each runs after the one before."""

    replays_event: int
    @property
    def added(self) -> int: ...
    @property
    def completed(self) -> int:
        """How many have been seen to finish."""
    def __init__(self, streams: Streams, word: int, word_on_device: int, /) -> None:
        """Kernels announce their end in the word, which is in pinned memory."""
    def __len__(self) -> int: ...
    def follow(self, stream: int, /) -> None:
        """Before a call: hold its stream for the last one."""
    def add(self, stream: int, seq: int, signature: bytes, held: list[object], /) -> None: ...
    def sweep(self) -> list[tuple[int, bytes, list[object], list[tuple[Any, ...]]]]:
        """Take off the calls that have finished. Each is an `InflightOp` of `_gpu/inflight.py`."""
    def signature_of(self, tag: int, /) -> bytes | None: ...
    def close(self) -> None: ...

LONGEST_EXPORT: int

def ipc_table_bytes(size: int, /) -> int:
    """For each rank."""

class IpcTables:
    """One rank's side of `gpu/ipc_tables.h`. Sets of ranks are bit masks."""

    def __init__(self, address: int, rank: int, size: int, /) -> None: ...
    def publish(
        self,
        row: int,
        kind: int,
        awaited: bool,
        importers: int,
        base: int,
        pieces: int,
        piece_bytes: int,
        handle: bytes,
        /,
    ) -> int:
        """Returns the export's name."""
    def offer(self, name: int, offered: int, handles: bytes, /) -> None: ...
    def withdraw(self, name: int, /) -> None: ...
    def pieces_mapped(self, name: int, importers: int, pieces: int, /) -> list[int]:
        """By each importer; -1 if it cannot map them."""
    def wake_reclaimers(self, ranks: int, /) -> None: ...
    def sleep(self, seconds: float, /) -> None:
        """For under a second, unless this rank's reclaimer has been woken since it last slept."""

class Importer:
    """`gpu/importer.h` describes it."""

    @property
    def opened(self) -> int: ...
    def __init__(
        self, streams: Streams, member: Member, tables: IpcTables, own_process: int, /
    ) -> None: ...
    def stop(self) -> None:
        """After this, all imports count as withdrawn."""
    def pending(self) -> list[tuple[int, int, int, bool, int, int, int, bytes]]:
        """Each is an `Offer` of `_gpu/imports.py`."""
    def answer(self, owner: int, name: int, address: int, pieces: int, /) -> None:
        """With the address once all is mapped, or else the pieces so far. With neither, refuse."""
    def take_withdrawn(self) -> list[tuple[int, int, int]]:
        """The owner, the name, and the address of an IPC handle that is open, or 0."""
    def forget(self, owner: int, name: int, /) -> None: ...

class Directory:
    """`gpu/directory.h` describes it."""

    @property
    def export_hits(self) -> int: ...
    def __init__(self, streams: Streams, tables: IpcTables, /) -> None: ...
    def add_region(self, region: int, bases: Sequence[int], stride: int, /) -> None: ...
    def drop_region(self, region: int, /) -> bool: ...
    def exports_by_use(self) -> list[int]: ...
    def clear(self) -> None: ...

class GpuPlan:
    """`gpu/gpu_plan.h` describes it."""

    def __init__(
        self,
        spins: tuple[bool, bool],
        limits: tuple[int, ...],
        grids: tuple[int, ...],
        groups: Sequence[int],
        /,
    ) -> None: ...
    def algorithm(self, collective: int, nbytes: int, captured: bool, /) -> int: ...
    def blocks(self, algorithm: int, nbytes: int, /) -> int: ...
    def fuses(self, rows: int, row_bytes: int, captured: bool, /) -> bool: ...
    def move_grid(self, nbytes: int, /) -> int: ...

class GpuQueue:
    """`gpu/gpu_queue.h` and `gpu/device_barrier.h` describe it."""

    calls: int
    captured_calls: int
    raised_in: int
    @property
    def eager_calls(self) -> int: ...
    @property
    def staged_calls(self) -> int: ...
    @property
    def symmetric_calls(self) -> int: ...
    @property
    def bytes(self) -> int: ...
    def __init__(
        self,
        member: Member,
        inflight: InflightOps,
        directory: Directory,
        exports: object,
        holds_arrays: bool,
        has_threads: bool,
        own_process: int,
        /,
    ) -> None: ...
    def set_up(
        self,
        plan: GpuPlan,
        comm: builtins.bytes,
        answers: int,
        staging: tuple[int, int, int],
        through_host: bool,
        announces: bool,
        launches_early: bool,
        events: Sequence[int],
        common_kernels: dict[str, int],
        /,
    ) -> None:
        """`staging` is its address, its length, and that of a round."""
    def log(self) -> None:
        """This and the next two are part of the member's current call."""
    def enter(self, stream: int, /) -> None: ...
    def leave(self, stream: int, /) -> None: ...
    def find_call(self, tag: int, /) -> builtins.bytes | None: ...
    def waits_for_a_peer(self) -> bool: ...

class Norm:
    """`calls/norm.h` describes it."""

    residual: object
    producers: list[int]
    def run_on_host(self) -> None: ...
    def queue(self, streams: Streams, kernel: int, strided: int, stream: int, /) -> None: ...

class P2pOp: ...

class Finishing(enum.Enum):
    NONE = 0
    MATCHED = 1
    ALL = 2

class P2pQueue:
    """`gpu/p2p_queue.h` describes it."""

    serial: int
    graphs: int
    def __init__(
        self, queue: GpuQueue, comm: bytes, memory: tuple[int, ...], kernels: dict[str, int], /
    ) -> None:
        """`memory` has the addresses and the stream in `P2pSetup`."""
    def __len__(self) -> int: ...
    def finish(self, op: P2pOp, stream: int, /) -> None: ...
    def sweep(self, finishing: Finishing, /) -> None: ...
    def is_finishing(self, finishing: Finishing, last_serial: int, /) -> bool: ...
    def holds_a_stream(self) -> bool: ...
    def has_lost_one(self, even_a_posted_recv: bool, /) -> bool: ...
    def unmatched(self) -> int:
        """What tells it from the others; or 0."""
    def check_unmatched(self, waited_ns: int, /) -> None: ...
    def drop_unmatched(self) -> bool: ...
    def may_be_linked_later(self, region: int, /) -> bool: ...
    def show_card(self, rank: int, card: bytes, /) -> None: ...
    def card(self, rank: int, /) -> bytes: ...
    def give_verdict(self, rank: int, on: int, verdict: int, /) -> None: ...
    def verdict(self, rank: int, on: int, /) -> int: ...

def tag(signature: bytes, /) -> int: ...
def add_reasons_to_wait(count: int, /) -> None: ...
def set_frees_are_ordered(ordered: bool, /) -> None:
    """While it is set, this thread's GPU collectives take torch tensors, and do not hold them."""

def set_freeing(freeing: bool, /) -> None: ...

class Engine:
    """What a `Method` submits to, as its instance's `_engine`: see `bindings/engine.h`."""

    def __init__(self, owner: object, rank: int, size: int, member: Member | None, /) -> None: ...

class JobQueue:
    """Functions that one thread runs in order: see `bindings/engine.h`."""

    is_eager: bool
    pushed: int
    finished: int
    def push(self, job: Callable[[], object] | None, /) -> int: ...
    def serve(self) -> None: ...
    def wait(self, count: int, seconds: float = ..., /) -> bool: ...

class Method:
    """If it fails it calls its instance's `_after_error`, and with no engine `_raise_unusable`."""

def make_method(
    function: Callable[..., Any],
    collective: int,
    names: tuple[str, ...],
    defaults: tuple[object, ...],
    positional: int,
    /,
) -> Method: ...

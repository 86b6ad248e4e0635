"""One call of each kind, for tests that put every kind through the same hazard."""

import numpy as np

from reference import assert_same_bits, data, reduce

COLLECTIVES = [
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
]
ROOTED = ["reduce", "broadcast", "gather", "scatter"]
REDUCING = ["all_reduce", "reduce", "reduce_scatter"]
_CUT = ["reduce_scatter", "all_to_all", "scatter"]


def source(kind, rank, size, piece, dtype="float32", round=0):
    """A rank's input, where `piece` elements go from one rank to another."""
    return data(rank, piece * (size if kind in _CUT else 1), dtype, round)


def result(kind, rank, sources, root=0, op="sum"):
    """What NumPy makes of all ranks' inputs."""
    size = len(sources)
    if kind in ("reduce", "gather") and rank != root:
        return None
    if kind == "all_to_all":
        return np.concatenate([np.split(x, size)[rank] for x in sources])
    if kind in ("all_gather", "gather"):
        return np.concatenate(sources)
    whole = reduce(sources, op) if kind in REDUCING else sources[root]
    return np.split(whole, size)[rank] if kind in _CUT else whole


def make(comm, kind, x, root=0, op="sum", **options):
    if kind in ROOTED:
        options["root"] = root
    if kind in REDUCING:
        options["op"] = op
    return getattr(comm, kind)(x, **options)


def plain(comm, kind, piece=5, dtype="float32", round=0, **options):
    return make(comm, kind, source(kind, comm.rank, comm.size, piece, dtype, round), **options)


def verify(comm, kind, got, piece=5, dtype="float32", round=0, **options):
    sources = [source(kind, rank, comm.size, piece, dtype, round) for rank in range(comm.size)]
    if (want := result(kind, comm.rank, sources, **options)) is None:
        assert got is None, kind
    else:
        assert_same_bits(got, want, f"{kind} of {piece} x {dtype}, round {round}")


def checked(comm, kind, piece=5, dtype="float32", round=0, **options):
    got = plain(comm, kind, piece, dtype, round, **options)
    verify(comm, kind, got, piece, dtype, round, **options)


def check_all(comm, piece=5):
    """Every collective and a ring of messages: what a communicator that works can do."""
    for round, kind in enumerate(COLLECTIVES):
        checked(comm, kind, piece, round=round, root=round % comm.size)
    work = comm.send(data(comm.rank, piece), (comm.rank + 1) % comm.size, async_op=True)
    before = (comm.rank - 1) % comm.size
    assert_same_bits(comm.recv(np.empty(piece, "float32"), before), data(before, piece))
    work.wait()


def members(comm, name):
    """What each rank calls itself, in rank order."""
    return comm.all_gather(np.array([name])).tolist()


def blamed(errors):
    """The one verdict that all these errors give."""
    (verdict,) = {(type(error), *getattr(error, "ranks", ())) for error in errors}
    return verdict


def before_next(owner, name, how):
    """Makes this process do `how` when it next calls one of the client's functions."""
    original = getattr(owner, name)

    def hook(*arguments, **options):
        setattr(owner, name, original)
        how()
        return original(*arguments, **options)

    setattr(owner, name, hook)

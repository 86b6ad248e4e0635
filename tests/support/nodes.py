"""Nodes on loopback, each with a daemon of its own, and the bits that they must give."""

import os
import tempfile
import time
from contextlib import ExitStack, contextmanager

import numpy as np

import clique_client as clique
import harness
import reference
import torch_ranks
from mix import Mix


class Nodes:
    """A layout is a string with a letter for each rank's node, as in "aabb"."""

    def __init__(self, directories):
        self.directories = dict(zip("abc", directories, strict=False))

    def env(self, layout):
        return lambda rank: {"CLIQUE_DIR": self.directories[layout[rank]]}

    def run(self, layout, function, *, timeout=60, **options):
        """What `function(comm)` returns on each rank."""
        name = unique_id()

        def member(rank):
            with clique.init(name, rank=rank, size=len(layout), timeout=60) as comm:
                comm.timeout = timeout
                result = function(comm)
            finish_leaving()
            return result

        return torch_ranks.run(len(layout), member, env=self.env(layout), **options)

    def in_group(self, layout, function, **options):
        return torch_ranks.in_group(len(layout), function, env=self.env(layout), **options)


class Spread:
    """Like `harness.Ranks`, with fresh processes for each function. The last is on a node of its
    own, so that values are combined in the same order as on one node."""

    def __init__(self, cluster, size, *, threads=1):
        self.size, self._threads = size, threads
        self._env = cluster.env("a" * (size - threads) + "b" * threads)

    def start_raw(self, function):
        self._function = function

    def results(self, **options):
        size, threads, env, function = self.size, self._threads, self._env, self._function

        def with_torch_imported(_):
            with harness.Ranks(size, threads=threads, env=env) as ranks:
                ranks.start_raw(function)
                return ranks.results(**options)

        return torch_ranks.run(1, with_torch_imported)[0]

    def run(self, function, *, timeout=30, **options):
        name, size = unique_id(), self.size

        def member(rank):
            with clique.init(name, rank=rank, size=size, timeout=timeout) as comm:
                return function(comm)

        self.start_raw(member)
        return self.results(**options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


def ones():
    return np.ones(1000, "float32")


def check_sound(comm):
    total = comm.all_reduce(np.full(1000, comm.rank + 1))
    assert (total == comm.size * (comm.size + 1) // 2).all()


def unique_id():
    return clique.unique_id(host="127.0.0.1")


def grown(comm, size):
    """Calls `grow` until the communicator has this size."""
    deadline = time.monotonic() + 30
    while comm.size < size:
        assert time.monotonic() < deadline, "nobody has come"
        time.sleep(0.01)
        comm = comm.grow()
    return comm


def node_engine(comm):
    """The engine that serves the rank's own node."""
    return comm._dispatcher._node.engine if comm._spans_nodes else comm._dispatcher


def finish_leaving():
    """As the interpreter's exit does, which the harness's processes skip."""
    from clique_client._core import process_state

    for resident in list(process_state.present):
        if type(resident).__name__ == "MultinodeEngine":
            resident.close_at_exit()
            resident.finish_at_exit()


@contextmanager
def started(count):
    """The first node's daemon is the one that all tests share."""
    with ExitStack() as stack:
        directories = [os.environ["CLIQUE_DIR"]]
        for _ in range(count - 1):
            directories.append(stack.enter_context(tempfile.TemporaryDirectory(prefix="clique-")))
            stack.enter_context(harness.daemon(directories[-1]))
        yield Nodes(directories)


def reduce(arrays, layout, op="sum"):
    """In rank order on each node and then in node order, rounded once."""
    dtype = arrays[0].dtype
    if dtype in reference.COMPLEX:
        return reduce([x.view(np.finfo(dtype).dtype) for x in arrays], layout, op).view(dtype)
    wide = np.dtype("float32") if dtype in reference.FLOATS[:2] else dtype
    inner = "sum" if op == "avg" else op
    by_node = {}
    for node, array in zip(layout, arrays, strict=True):
        by_node.setdefault(node, []).append(array.astype(wide))
    total = reference.reduce([reference.reduce(xs, inner) for xs in by_node.values()], inner)
    with np.errstate(all="ignore"):
        return (total / wide.type(len(arrays)) if op == "avg" else total).astype(dtype)


class MixAcrossNodes(Mix):
    def __init__(self, comm, layout, *arguments):
        super().__init__(comm, *arguments)
        own = np.array([ord(layout[comm.rank])])
        self.layouts = {id(c): c.all_gather(own).tolist() for c in self.comms[1:] if c}

    def total(self, rows):
        values = [self.values(rank, rows) for rank in range(self.comm.size)]
        return reduce(values, self.layouts[id(self.comm)], self.op)


def check_special_values(comm, layout, place):
    for dtype in reference.FLOATS:
        inputs = [reference.special(rank, comm.size, dtype) for rank in range(comm.size)]
        for op in ("sum", "avg", "prod", "min", "max"):
            got = place.download(comm.all_reduce(place.upload(inputs[comm.rank]), op))
            want = reduce(inputs, layout, op)
            numbers = want == want  # a NaN's payload may differ
            assert np.array_equal(got == got, numbers)
            reference.assert_same_bits(got[numbers], want[numbers], f"{op} of {dtype}")


def check_codec(comm, layout, place):
    """Returns the result, which must be the same on all ranks."""
    count = 50_001
    inputs = [reference.data(rank, count, reference.BFLOAT16) for rank in range(comm.size)]
    inputs[-1][[5, 30_000]] = np.nan, -np.inf
    sent, results = [], []
    for codec in (None, "logfmt10"):
        before = comm.stats()["network_bytes"]
        x = place.upload(inputs[comm.rank])
        results.append(place.download(comm.all_reduce(x, "avg", codec=codec)))
        sent.append(comm.stats()["network_bytes"] - before)
    exact, got = (result.astype("float32") for result in results)
    assert np.isnan(got[5]) and got[30_000] == -np.inf
    finite = np.isfinite(exact)
    assert 0 < np.linalg.norm((got - exact)[finite]) < 0.02 * np.linalg.norm(exact[finite])
    plain, encoded = comm.all_reduce(np.array(sent))
    assert encoded < 0.5 * plain  # 10 bits twice, against 32 and 16
    if sent[0] > count:
        assert comm.stats()["codec_cast_share"] > 0.9
    return got.tobytes()

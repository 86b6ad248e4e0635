"""A seeded random mix of every kind of call, checked against NumPy, on the host or the GPU."""

import random
import time

import numpy as np

import reference

KINDS = [
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "gather",
    "scatter",
    "ring",
    "barrier",
]
_MOVED_ONLY = [np.dtype("S3"), np.dtype("datetime64[s]")]


class OnHost:
    device = "cpu"
    types = _MOVED_ONLY

    def upload(self, array):
        return array.copy()

    def write(self, x, array):
        x[...] = array

    def download(self, x):
        return x.copy()


class Mix:
    """All ranks draw the same calls from `seed`. How each makes them is its own choice: blocking
    or not, with or without `out`, strided, in symmetric memory, or late."""

    def __init__(self, comm, place, seed, longest=300_000):
        self.place, self.longest = place, longest
        self.shared, self.own = random.Random(seed), random.Random(f"{seed}/{comm.rank}")
        halves = comm.split(comm.rank % 2, -comm.rank)
        tail = comm.split_strided(1, 1, comm.size - 1) if comm.size > 1 else None
        self.comms = [comm, comm, halves, tail]
        self.symmetric = comm.empty(1 << 20, "uint8", place.device)
        self.symmetric_is_free = True
        self.pools, self.pending = {}, []

    def run(self, calls):
        for number in range(calls):
            seed = self.shared.getrandbits(32)
            kind, self.comm = self.shared.choice(KINDS), self.shared.choice(self.comms)
            if self.comm is None:
                continue
            if self.own.random() < 0.02:
                time.sleep(self.own.random() * 2e-3)
            self.draw = draw = random.Random(seed)
            self.dtype, self.op = draw.choice(reference.REDUCTIONS)
            if "reduce" not in kind and self.place.types and draw.random() < 0.1:
                self.dtype = draw.choice(self.place.types)
            self.row = draw.choice([(), (), (3,), (2, 2)])
            self.root = draw.randrange(self.comm.size)
            self.label = f"call {number}, {kind} of {self.dtype} among {self.comm.size}"
            self.offset = draw.randrange(1000)
            getattr(self, kind)()
            if len(self.pending) > self.own.randrange(8):
                self.settle()
        self.settle()
        for comm in self.comms[2:]:
            if comm:
                comm.close()

    def settle(self):
        self.own.shuffle(self.pending)
        for label, work, want in self.pending:
            got = work()
            if want is None:
                assert got is None, label
            else:
                reference.assert_same_bits(self.place.download(got), want, label)
        self.pending, self.symmetric_is_free = [], True

    def rows(self):
        limit = self.draw.choices([64, 4096, 70_000, self.longest], [8, 8, 3, 0.3])[0]
        return self.draw.randrange(limit) // (self.dtype.itemsize * int(np.prod(self.row)))

    def counts(self):
        """Each rank's rows, and whether they are uneven."""
        size = self.comm.size
        if self.draw.random() < 0.5:
            return [self.rows() // size] * size, False
        return [self.rows() // size * (self.draw.random() < 0.8) for _ in range(size)], True

    def values(self, rank, rows):
        """Making random numbers for every call would take longer than the calls."""
        if self.dtype not in self.pools:
            source = "uint8" if self.dtype in _MOVED_ONLY else self.dtype
            count = (2 * self.longest + 160_000) // self.dtype.itemsize
            length = count * self.dtype.itemsize // np.dtype(source).itemsize
            self.pools[self.dtype] = reference.data(0, length, source).view(self.dtype)
        start = self.offset + 1009 * rank % 8000
        count = rows * int(np.prod(self.row))
        return self.pools[self.dtype][start : start + count].reshape(rows, *self.row)

    def array(self, values):
        choice = self.own.random()
        if choice < 0.15 and values.size:
            return self.place.upload(np.repeat(values, 2, axis=0))[::2]
        if choice < 0.6 and self.symmetric_is_free and 0 < values.nbytes <= self.symmetric.nbytes:
            self.symmetric_is_free = False
            x = self.symmetric[: values.nbytes].view(self.dtype).reshape(values.shape)
            self.place.write(x, values)
            return x
        return self.place.upload(values)

    def mine(self, rows):
        return self.array(self.values(self.comm.rank, rows))

    def blank(self, like):
        return self.array(self.values(99, len(like)))

    def out(self, want):
        return self.blank(want) if want is not None and self.own.random() < 0.5 else None

    def call(self, method, want, *arguments, async_op=None, **options):
        if async_op or self.own.random() < 0.3:
            work = method(*arguments, **options, async_op=True).wait
        else:
            result = method(*arguments, **options)
            work = lambda: result  # noqa: E731
        self.pending.append((self.label, work, want))

    def total(self, rows):
        return reference.reduce([self.values(r, rows) for r in range(self.comm.size)], self.op)

    def on_root(self, value):
        return value() if self.comm.rank == self.root else None

    def piece(self, array, counts, rank):
        return array[sum(counts[:rank]) :][: counts[rank]]

    def all_reduce(self):
        want = self.total(rows := self.rows())
        self.call(self.comm.all_reduce, want, self.mine(rows), self.op, out=self.out(want))

    def reduce(self):
        rows = self.rows()
        want = self.on_root(lambda: self.total(rows))
        options = {"root": self.root, "out": self.out(want)}
        self.call(self.comm.reduce, want, self.mine(rows), self.op, **options)

    def broadcast(self):
        rows = self.rows()
        self.call(self.comm.broadcast, self.values(self.root, rows), self.mine(rows), self.root)

    def all_gather(self):
        counts, uneven = self.counts()
        want = np.concatenate([self.values(r, rows) for r, rows in enumerate(counts)])
        options = {"out": self.out(want), "counts": counts if uneven else None}
        self.call(self.comm.all_gather, want, self.mine(counts[self.comm.rank]), **options)

    def reduce_scatter(self):
        counts, uneven = self.counts()
        want = self.piece(self.total(sum(counts)), counts, self.comm.rank)
        options = {"out": self.out(want), "counts": counts if uneven else None}
        self.call(self.comm.reduce_scatter, want, self.mine(sum(counts)), self.op, **options)

    def all_to_all(self):
        size, rank = self.comm.size, self.comm.rank
        counts, uneven = self.counts()
        sent = [self.draw.sample(counts, size) for _ in range(size)]
        pieces = [self.piece(self.values(r, sum(counts)), sent[r], rank) for r in range(size)]
        want = np.concatenate(pieces)
        options = {"send_counts": sent[rank], "recv_counts": [len(p) for p in pieces]}
        x = self.mine(sum(counts))
        out = x if not uneven and self.own.random() < 0.2 else self.out(want)
        self.call(self.comm.all_to_all, want, x, out=out, **(options if uneven else {}))

    def gather(self):
        rows, ranks = self.rows() // self.comm.size, range(self.comm.size)
        want = self.on_root(lambda: np.concatenate([self.values(r, rows) for r in ranks]))
        self.call(self.comm.gather, want, self.mine(rows), self.root, out=self.out(want))

    def scatter(self):
        counts = [self.rows() // self.comm.size] * self.comm.size
        want = self.piece(self.values(self.root, sum(counts)), counts, self.comm.rank)
        x = self.on_root(lambda: self.mine(sum(counts)))
        out = self.blank(want) if x is None else self.out(want)
        self.call(self.comm.scatter, want, x, self.root, out=out)

    def ring(self):
        """Two messages to the rank `root` places on, posted in an order of this rank's own."""
        comm, posts = self.comm, []
        after, before = ((comm.rank + step) % comm.size for step in (self.root, -self.root))
        for tag, rows in enumerate([self.rows(), self.rows()]):
            sent, want = self.values(comm.rank + tag, rows), self.values(before + tag, rows)
            posts += [(comm.send, sent, self.array(sent), after, tag)]
            posts += [(comm.recv, want, self.blank(want), before, tag)]
        self.own.shuffle(posts)
        for post in posts[:-1]:
            self.call(*post, async_op=True)
        self.call(*posts[-1])

    def barrier(self):
        self.comm.barrier(device=self.place.device)

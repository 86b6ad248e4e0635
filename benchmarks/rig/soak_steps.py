"""The soak's work: a seeded mix of calls, with arguments of varied types and checked results."""

import contextlib
import importlib.util
import random

import numpy as np

import clique_client as clique

torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None

ROWS = (2, 200, 2_500, 40_000)  # on both sides of the host's thresholds
IN_PLACE_COUNT = 1 << 19
_CUT = ("reduce_scatter", "all_to_all", "scatter")
_ROOTED = ("reduce", "broadcast", "gather", "scatter")
_KINDS = ("all_reduce", "all_gather", *_CUT, *_ROOTED)


class SoakError(Exception):
    pass


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise SoakError(complaint)


def values(rank: int, number: int, rows: int) -> np.ndarray:
    return (np.arange(2 * rows).reshape(rows, 2) + number) * (rank + 1)


class Step:
    """All ranks draw the same call from the seed, and each its own way of making it."""

    def __init__(self, comm: clique.Communicator, seed: int, number: int) -> None:
        self.comm, self.number = comm, number
        self.shared = random.Random(f"{seed} {number}")
        self.own = random.Random(f"{seed} {number} {comm.rank}")

    def array(self, x: np.ndarray) -> object:
        forms = [x, x, np.repeat(x, 2, axis=0)[::2]]
        forms += [memoryview(x)] * bool(x.size) + [torch and torch.from_numpy(x)] * 3 * bool(torch)
        return self.own.choice(forms)

    def numbers(self, value: int | list[int]) -> object:
        return self.own.choice(
            [value, np.array(value), *[torch and torch.tensor(value)] * 2 * bool(torch)]
        )

    def collective(self, comm: clique.Communicator | None = None) -> None:
        comm = comm or self.comm
        me, size, shared = comm.rank, comm.size, self.shared
        kind, rows, root = shared.choice(_KINDS), shared.choice(ROWS), shared.randrange(size)
        options: dict[str, object] = {"root": self.numbers(root)} if kind in _ROOTED else {}
        counts = [rows] * size
        if kind in ("reduce_scatter", "all_to_all", "all_gather") and shared.random() < 0.6:
            shift = shared.randrange(-2, 3)
            counts[0] += shift
            counts[-1] -= shift
            if kind == "all_to_all":
                options["send_counts"] = self.numbers(counts)
                options["recv_counts"] = self.numbers([counts[me]] * size)
            else:
                options["counts"] = self.numbers(counts)
        lengths = [sum(counts)] * size if kind in _CUT else counts
        inputs = [values(rank, self.number, lengths[rank]) for rank in range(size)]
        mine = slice(sum(counts[:me]), sum(counts[: me + 1])) if kind in _CUT else slice(None)
        if "reduce" in kind:
            want = sum(inputs)[mine]
        elif kind in ("broadcast", "scatter"):
            want = inputs[root][mine]
        else:
            want = np.concatenate([x[mine] for x in inputs])
        queued = self.own.random() < 0.3
        got = getattr(comm, kind)(self.array(inputs[me].copy()), async_op=queued, **options)
        got = got.wait() if queued else got
        if kind in ("reduce", "gather") and me != root:
            require(got is None, f"{kind} gave a result off the root in step {self.number}")
        else:
            require(np.array_equal(got, want), f"a wrong {kind} in step {self.number}")

    def messages(self) -> None:
        """A ring of them, under way during a collective."""
        comm, rows = self.comm, self.shared.choice(ROWS)
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        works = [
            comm.send(
                self.array(values(comm.rank, tag, rows)), self.numbers(after), tag, async_op=True
            )
            for tag in (0, 1)
        ]
        early = comm.recv(self.array(values(-1, 0, rows)), before, self.numbers(1), async_op=True)
        self.collective()
        late = comm.recv(self.array(values(-1, 0, rows)), before)
        for tag, got in enumerate([late, early.wait()]):
            require(
                np.array_equal(got, values(before, tag, rows)),
                f"a wrong message in step {self.number}",
            )
        for work in works:
            work.wait()

    def refusals(self) -> None:
        comm = self.comm
        after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
        for call in (
            lambda: comm.all_reduce(np.ones(1), opp="sum"),
            lambda: comm.all_gather(np.ma.ones(1)),
            lambda: comm.send(None, after),
            lambda: comm.recv(None, before),
        ):
            with contextlib.suppress(TypeError):
                call()
                raise SoakError(f"a bad call passed in step {self.number}")

    def team(self, colors: int) -> None:
        team = self.comm.split(self.comm.rank % colors, -self.comm.rank)
        try:
            self.collective(team)
        except (clique.PeerLostError, clique.CollectiveTimeoutError) as error:
            raise clique.AbortedError(f"in a team: {error}") from None  # it has the team's numbers
        finally:
            if self.own.random() < 0.5:  # or else it is dropped
                team.close()

"""Train while ranks are killed at random, and end with the very bits of an undisturbed run.

    clique run -n 4 --respawn 20 examples/rejoin.py [--kills N] [--seed N] [--device cuda]

The ranks fit a logistic regression. The survivors of each kill shrink and train on; `clique run`
starts the dead rank again; and the `grow` at the end of each step takes it back in.

A batch is cut into a fixed number of shards, which are always added in the same order. So the
weights do not depend on how many ranks there were at any step.
"""

import argparse
import hashlib
import importlib
import os
import random
import signal
import sys
import time
from typing import Any

import numpy as np

import clique_client as clique

FEATURES, SHARDS, SHARD_ROWS, STEPS = 32, 8, 32, 300
LEARNING_RATE = 2.0
STEP_SECONDS = 0.01  # stands in for a real model's work, so that ranks are back before the end
TRUTH = np.random.default_rng(0).normal(size=FEATURES)


def shard(step: int, index: int) -> tuple[Any, Any]:
    """It depends on nothing else, so any rank can take it over."""
    samples = np.random.default_rng([1, step, index]).normal(size=(SHARD_ROWS, FEATURES))
    return samples, samples @ TRUTH > 0


class Model:
    def __init__(self, xp: Any) -> None:
        self.xp, self.weights, self.step = xp, xp.zeros(FEATURES), 0

    def gradients(self, rank: int = 0, size: int = 1) -> Any:
        """A row for each shard. Those of other ranks are zero, so a sum over ranks is exact."""
        xp = self.xp
        rows = xp.zeros((SHARDS, FEATURES))
        for index in range(rank, SHARDS, size):
            samples, labels = map(xp.asarray, shard(self.step, index))
            errors = 1 / (1 + xp.exp(-(samples * self.weights).sum(axis=1))) - labels
            rows[index] += (samples * errors[:, None]).sum(axis=0)
        return rows

    def update(self, rows: Any) -> None:
        self.weights -= LEARNING_RATE / (SHARDS * SHARD_ROWS) * rows.sum(axis=0)
        self.step += 1

    def catch_up(self, comm: clique.Communicator) -> None:
        """All take the latest state. A newcomer has none, and survivors may be a step apart."""
        steps = comm.all_gather(np.array([self.step]))
        # Into a copy, because the output of a call that fails is undefined.
        weights = comm.broadcast(self.weights.copy(), root=int(steps.argmax()))
        comm.synchronize()
        self.weights, self.step = weights, int(steps.max())

    def digest(self) -> str:
        return hashlib.sha256(self.weights.tobytes()).hexdigest()[:16]


def train(comm: clique.Communicator, model: Model, size: int, deaths: set[int]) -> None:
    """This process dies in any of the steps `deaths`, unless it has only just come back."""
    synced, born = None, None
    while True:
        try:
            if comm is not synced:  # it is new, from init, shrink or grow
                model.catch_up(comm)
                synced, born = comm, model.step if born is None else born
                if comm.joined and comm.rank == 0:
                    print(f"step {model.step}: ranks {comm.joined} came back", flush=True)
            if model.step < STEPS:
                rows = model.gradients(comm.rank, comm.size)
                if model.step in deaths and model.step != born and comm.size > 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                comm.all_reduce(rows)
                comm.synchronize()  # a GPU call may fail after it has returned
                model.update(rows)
            elif comm.size == size:
                return comm.close()
            time.sleep(STEP_SECONDS)
            comm = comm.grow()
        except (clique.PeerLostError, clique.CollectiveTimeoutError) as error:
            comm = comm.shrink()
            if comm.rank == 0:
                print(f"step {model.step}: {error}; going on with {comm.size} ranks", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train while ranks are killed at random.")
    parser.add_argument("--kills", type=int, default=8, help="how many deaths, at most")
    parser.add_argument("--seed", help="fixes who is killed when; by default each job differs")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if "CLIQUE_RESPAWN_COUNT" not in os.environ or not 0 <= options.kills < STEPS:
        parser.error(f"it needs `clique run --respawn`, and fewer than {STEPS} kills")
    place, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dice = random.Random(options.seed or os.environ["TORCHELASTIC_RUN_ID"])
    steps = dice.sample(range(1, STEPS), options.kills)
    deaths = {step for step in steps if dice.randrange(size) == place}

    xp = importlib.import_module("cupy" if options.device == "cuda" else "numpy")
    model = Model(xp)
    model.gradients()  # CuPy compiles now, while nobody is waiting for this rank
    train(clique.init(timeout=60), model, size, deaths)

    alone = Model(xp)
    while alone.step < STEPS:
        alone.update(alone.gradients())
    if model.digest() != alone.digest():
        sys.exit(f"rank {place}: the weights are not those of an undisturbed run")
    if place == 0:
        samples, labels = map(xp.asarray, shard(STEPS, 0))
        accuracy = float((((samples * model.weights).sum(axis=1) > 0) == labels).mean())
        print(f"finished {STEPS} steps on {size} ranks, held-out accuracy: {accuracy:.1%}")
        print(f"weights: sha256 {model.digest()}; undisturbed: sha256 {alone.digest()}")


if __name__ == "__main__":
    main()

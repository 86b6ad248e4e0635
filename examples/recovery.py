"""Keep training after a rank is killed.

    clique run -n 4 --grace inf examples/recovery.py [--victim RANK] [--at STEP]

The ranks fit a logistic regression, each taking a share of every batch. One kills itself with
SIGKILL. The others regroup, share the batches out afresh and finish, with the weights that one
process would have reached. `clique run` still exits with the dead rank's status, 137.
"""

import argparse
import os
import signal
import sys

import numpy as np
from numpy.typing import NDArray

import clique_client as clique

Array = NDArray[np.float64]

FEATURES, BATCH, STEPS = 32, 256, 200
LEARNING_RATE = 2.0
# Sharing a batch out changes only the order of additions. One lost step moves a weight by 1e-2.
TOLERANCE = 1e-9
TRUTH = np.random.default_rng(0).normal(size=FEATURES)


def batch(step: int) -> tuple[Array, NDArray[np.bool_]]:
    """It depends on the step alone, so any rank can take over any part of it."""
    samples = np.random.default_rng([1, step]).normal(size=(BATCH, FEATURES))
    return samples, samples @ TRUTH > 0


def gradient(weights: Array, step: int, rank: int = 0, size: int = 1) -> Array:
    """One rank's share of the batch's mean gradient."""
    samples, labels = batch(step)
    samples, labels = samples[rank::size], labels[rank::size]
    share: Array = samples.T @ (1 / (1 + np.exp(-samples @ weights)) - labels) / BATCH
    return share


def catch_up(comm: clique.Communicator, weights: Array, step: int) -> tuple[Array, int]:
    """The last call may have completed on some survivors only. All take the latest state."""
    steps = comm.all_gather(np.array([step]))
    # Into a copy, because the output of a call that fails is undefined.
    return comm.broadcast(weights.copy(), root=int(steps.argmax())), int(steps.max())


def train(comm: clique.Communicator, dies_at: int | None) -> tuple[clique.Communicator, Array]:
    weights, step = np.zeros(FEATURES), 0
    while True:
        try:
            weights, step = catch_up(comm, weights, step)
            while step < STEPS:
                if step == dies_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                total = comm.all_reduce(gradient(weights, step, comm.rank, comm.size))
                weights, step = weights - LEARNING_RATE * total, step + 1
            return comm, weights
        except (clique.PeerLostError, clique.CollectiveTimeoutError) as error:
            comm = comm.shrink()
            if comm.rank == 0:
                print(f"step {step}: {error}; going on with {comm.size} ranks", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Keep training after a rank is killed.")
    parser.add_argument("--victim", type=int, default=0, help="the rank that is killed")
    parser.add_argument("--at", type=int, default=STEPS // 2, help="the step at which it dies")
    options = parser.parse_args()

    with clique.init() as first:
        if first.size < 2 or not 0 <= options.victim < first.size or not 0 <= options.at < STEPS:
            parser.error(f"it needs 2 ranks or more, one as the victim, and a step below {STEPS}")
        comm, weights = train(first, options.at if first.rank == options.victim else None)
        comm.close()

    alone = np.zeros(FEATURES)
    for step in range(STEPS):
        alone -= LEARNING_RATE * gradient(alone, step)
    difference = float(abs(weights - alone).max())
    if not difference <= TOLERANCE:
        sys.exit(f"rank {comm.rank}: weights are {difference:.1e} from those of one process")
    if comm.rank == 0:
        samples, labels = batch(STEPS)
        accuracy = np.mean((samples @ weights > 0) == labels)
        print(f"finished {STEPS} steps on {comm.size} ranks, held-out accuracy: {accuracy:.1%}")
        print(f"weights match those of one process: largest difference {difference:.1e}")


if __name__ == "__main__":
    main()

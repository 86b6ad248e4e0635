"""What a communicator holds goes when the communicator does."""

import numpy as np

import lifetimes


def test_nothing_waits_for_the_cycle_collector(run):
    run(3, lambda comm: lifetimes.check_nothing_stays(comm, lambda n: np.ones(n, "float32")))

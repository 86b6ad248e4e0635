"""Short runs of the soak."""

import subprocess
import sys
from pathlib import Path

import pytest

from torch_ranks import needs_torch

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


@pytest.mark.parametrize(("nodes", "jobs"), [(1, 24), pytest.param(3, 6, marks=needs_torch)])
def test_jobs_outlast_random_kills_of_ranks_and_daemons(nodes, jobs):
    flags = [f"--jobs={jobs}", f"--nodes={nodes}", "--seed=1", "--daemon-kills=0.25"]
    flags += ["--side-by-side=2"] * (nodes > 1)
    done = subprocess.run([sys.executable, SOAK, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{jobs} jobs" in done.stdout and "no hang, wrong result or leak" in done.stdout
    assert "killed 0 times" not in done.stdout and " 0 ranks" not in done.stdout

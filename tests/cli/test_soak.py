"""A short run of the soak."""

import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[2] / "benchmarks" / "soak.py"


def test_jobs_outlast_random_kills_of_ranks_and_the_daemon():
    flags = ["--jobs", "24", "--seed", "1", "--daemon-kills", "0.25"]
    done = subprocess.run([sys.executable, SOAK, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "24 jobs" in done.stdout and "no hang, wrong result or leak" in done.stdout
    assert " 0 times" not in done.stdout and " 0 ranks" not in done.stdout

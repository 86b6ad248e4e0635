"""Runs the programs of examples/frameworks on two ranks, with Gloo and with Clique."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torch_ranks import ENV

FOLDER = Path(__file__).parents[2] / "examples" / "frameworks"
TORCHS_OWN = ["ddp", "fsdp2", "tensor_parallel"]
_NEEDS = {"transformers": ["transformers", "accelerate"]}
OTHERS = [
    pytest.param(
        name,
        marks=pytest.mark.skipif(
            not all(map(importlib.util.find_spec, modules := _NEEDS.get(name, [name]))),
            reason=f"needs {' and '.join(modules)}",
        ),
    )
    for name in ("transformers", "accelerate", "lightning", "deepspeed")
]


def losses(name, flag=None):
    """With --share-gpus on the first GPU, and otherwise on the host."""
    env = {**os.environ, **ENV, "CLIQUE_REPLACE": ""}
    if flag == "--share-gpus":
        env |= {"CUDA_VISIBLE_DEVICES": "0", "PL_TRAINER_NUM_NODES": "2"}
    else:
        env |= {"CUDA_VISIBLE_DEVICES": "", "PL_TRAINER_DEVICES": "2", "DS_ACCELERATOR": "cpu"}
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "2", *filter(None, [flag])]
    command = [*launcher, FOLDER / f"train_{name}.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("CLIQUE_REPLACE is in force") == bool(flag), done.stderr
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("losses:"))
    return [float(word) for word in line.split()[1:]]


def check(name, flag, tolerance):
    gloos = losses(name)
    print(name, "Gloo:", gloos, "Clique:", ours := losses(name, flag))
    assert gloos[-1] < 0.9 * gloos[0], "it learns nothing, so agreement would prove little"
    assert ours == pytest.approx(gloos, rel=tolerance)

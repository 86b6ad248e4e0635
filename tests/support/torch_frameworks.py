"""Runs the programs of examples/frameworks on two ranks, with Gloo and with Clique."""

import contextlib
import importlib.util
import io
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from clique_client._bootstrap.launcher import free_port
from clique_client._cli.gpus import find_driver
from torch_ranks import ENV, run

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


def _launched(name, flag):
    """With --share-gpus on the first GPU, and otherwise on the host."""
    env = {**os.environ, **ENV, "CLIQUE_REPLACE": ""}
    if flag == "--share-gpus":
        env |= {"CUDA_VISIBLE_DEVICES": "0", "PL_TRAINER_NUM_NODES": "2"}
    else:
        env |= {"CUDA_VISIBLE_DEVICES": "", "PL_TRAINER_DEVICES": "2"}
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "2", *filter(None, [flag])]
    command = [*launcher, FOLDER / f"train_{name}.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("CLIQUE_REPLACE is in force") == bool(flag), done.stderr
    return done.stdout


def _forked(name, flag):
    """Where there is no GPU. It is far quicker, since these ranks have torch imported already."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port("127.0.0.1"))}

    def body(rank):
        from _clique_autoload.replace import replace_backends

        sys.path.append(str(FOLDER))
        if flag:
            replace_backends("nccl,gloo")
        with contextlib.redirect_stdout(io.StringIO()) as output:
            # Freeing a Gloo group joins its threads with the GIL held, and one may be wanting that.
            sys.kept_globals = runpy.run_path(str(FOLDER / f"train_{name}.py"))
        assert ("clique_client._torch.group" in sys.modules) == bool(flag)
        return output.getvalue()

    return run(2, body, env=lambda rank: job | {"RANK": str(rank), "WORLD_SIZE": "2"})[0]


def losses(name, flag=None):
    driver = find_driver()
    is_quick = name in TORCHS_OWN and not (driver and driver.gpus)
    output = (_forked if is_quick else _launched)(name, flag)
    (line,) = (line for line in output.splitlines() if line.startswith("losses:"))
    return [float(word) for word in line.split()[1:]]


def check(name, flag, tolerance):
    gloos = losses(name)
    print(name, "Gloo:", gloos, "Clique:", ours := losses(name, flag))
    assert gloos[-1] < 0.9 * gloos[0], "it learns nothing, so agreement would prove little"
    assert ours == pytest.approx(gloos, rel=tolerance)

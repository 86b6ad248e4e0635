"""The examples, run as their docstrings say."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_digits_ends_with_the_weights_of_one_process(device):
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "4"]
    example = [str(EXAMPLES / "digits.py"), "--device", device]
    result = subprocess.run([*launcher, *example], capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr
    assert f"ranks: 4, device: {device}" in result.stdout
    assert float(re.search(r"accuracy: (\S+)%", result.stdout)[1]) > 90
    assert float(re.search(r"largest difference (\S+)", result.stdout)[1]) < 1e-4


def test_recovery_trains_on_after_rank_0_is_killed():
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "3", "--grace", "inf"]
    example = [str(EXAMPLES / "recovery.py")]
    result = subprocess.run([*launcher, *example], capture_output=True, text=True, timeout=150)
    assert result.returncode == 137 and "Traceback" not in result.stderr, result.stderr
    assert re.search(r"step \d+: rank 0 died.*going on with 2 ranks", result.stdout)
    assert "finished 200 steps on 2 ranks" in result.stdout
    assert float(re.search(r"accuracy: (\S+)%", result.stdout)[1]) > 95
    assert float(re.search(r"largest difference (\S+)", result.stdout)[1]) < 1e-9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rejoin_ends_with_the_bits_of_an_undisturbed_run(device):
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "3", "--respawn", "9"]
    example = [str(EXAMPLES / "rejoin.py"), "--device", device, "--seed", "1"]
    result = subprocess.run([*launcher, *example], capture_output=True, text=True, timeout=150)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert result.stderr.count("killed by SIGKILL; starting it again") >= 2
    assert "on 3 ranks" in result.stdout and "came back" in result.stdout
    assert float(re.search(r"accuracy: (\S+)%", result.stdout)[1]) > 95
    disturbed, undisturbed = re.findall(r"sha256 (\w+)", result.stdout)
    assert disturbed == undisturbed


@pytest.mark.timeout(400)  # it may have to download the model
def test_tensor_parallel_gives_the_logits_of_one_process():
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs the extra examples")
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "2"]
    example = [str(EXAMPLES / "tensor_parallel.py")]
    result = subprocess.run([*launcher, *example], capture_output=True, text=True, timeout=350)
    assert result.returncode == 0, result.stderr
    pattern = r"(\w+): logits' error (\S+), top-1 agreement (\S+)%, perplexity ([\d.]+)"
    found = {name: list(map(float, rest)) for name, *rest in re.findall(pattern, result.stdout)}
    error, agreement, perplexity = found["float32"]
    assert error < 1e-5 and agreement == 100 and perplexity < 100
    error, agreement, _ = found["logfmt10"]
    assert found["bfloat16"][0] < error < 0.05 and agreement > 90


@pytest.mark.timeout(400)  # it may have to download the model
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_llama_gives_the_greedy_tokens_of_the_unsplit_model(device):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("needs the extra examples")
    launcher = [sys.executable, "-m", "clique_client", "run", "-n", "3"]
    example = [str(EXAMPLES / "llama.py"), "--tokens", "8", "--turns", "1"]
    example += ["--device", "cuda", "--seeded"] * (device == "cuda")
    result = subprocess.run([*launcher, *example], capture_output=True, text=True, timeout=350)
    assert result.returncode == 0, result.stderr
    assert device == "cuda" or "The capital of France is Paris" in result.stdout
    pattern = r"(\w+): \S+ tokens a second; 24 of 24 tokens are the unsplit model's"
    assert re.findall(pattern, result.stdout) == ["fused", "unfused"]

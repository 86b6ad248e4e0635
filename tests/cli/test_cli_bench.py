"""`clique bench`: sizes, its checker, and whole runs with real processes."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from clique_client._cli import main
from clique_client._cli.bench.data import (
    count_wrong,
    numpy_type,
    random_values,
    reduce_in_rank_order,
)
from clique_client._cli.bench.plan import Plan, plan_series, sweep_sizes
from clique_client._cli.bench.rank import _Sweep
from clique_client._cli.sizes import format_size, parse_size

QUICK = ["--iters", "2", "-w", "1"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)
needs_mps = pytest.mark.skipif(
    not shutil.which("nvidia-cuda-mps-control"), reason="MPS is not installed"
)


def bench(*arguments, env=None):
    command = [sys.executable, "-m", "clique_client", "bench", *arguments]
    environment = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)


def json_rows(*arguments):
    result = bench("--json", *QUICK, *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("text", ["4096", "4K", "4KiB", "4kb", "4 KB", "4096B", "0.00390625m"])
def test_spellings_of_a_size(text):
    assert parse_size(text) == 4096


@seeded
@given(st.integers(0, 1 << 40), st.integers(1, 4), st.sampled_from(["", "B", "iB"]), st.booleans())
def test_every_unit_is_a_power_of_1024(number, power, suffix, lower):
    text = f"{number}{'KMGT'[power - 1]}{suffix}"
    assert parse_size(text.lower() if lower else text) == number * 1024**power


@seeded
@given(st.integers(0, 1 << 20), st.integers(0, 50))
def test_a_printed_size_reads_back(number, shift):
    assert parse_size(format_size(number << shift)) == number << shift


@seeded
@given(st.text("0123456789.-+eKkMiB _", max_size=8) | st.text(max_size=4))
def test_any_text_is_a_size_or_is_quoted_in_the_refusal(text):
    try:
        assert parse_size(text) >= 0
    except ValueError as error:
        assert repr(text) in str(error)


@pytest.mark.parametrize("text", ["", "K", "-4", "4Q", "4iB", "4Ki", "1.5", "1e3", "4K4"])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a"):
        parse_size(text)


def test_sizes_become_whole_elements():
    assert sweep_sizes(0, 20, 3) == [0, 1, 3, 9]
    (series,) = plan_series("all_reduce", 2, "half", "max", [0, 1, 2, 3, 9])
    assert (series.dtype, series.op, series.counts) == ("float16", "max", [0, 1, 4])
    (series,) = plan_series("all_gather", 3, "int8", "avg", [0, 2, 3, 4, 11])
    assert (series.op, series.counts) == ("none", [0, 3, 9])


@pytest.mark.parametrize("name", ["bool", "int8", "bfloat16", "float64", "complex128"])
def test_the_checker_sees_one_bit(name):
    expected = random_values(0, 100, numpy_type(name))
    assert count_wrong(random_values(0, 100, numpy_type(name)), expected) == 0
    assert count_wrong(random_values(1, 100, numpy_type(name)), expected) > 25
    result = expected.copy()
    result.view(np.uint8)[[0, -1]] ^= 1
    assert count_wrong(result, expected) == 2


def test_the_checker_sees_another_order_of_ranks():
    inputs = [random_values(rank, 1000, numpy_type("float32")) for rank in range(3)]
    expected = reduce_in_rank_order(inputs, "sum")
    assert count_wrong((inputs[0] + inputs[1]) + inputs[2], expected) == 0
    assert count_wrong(inputs[0] + (inputs[1] + inputs[2]), expected) > 0


def test_json_is_all_of_stdout_and_adds_up():
    rows = json_rows(
        "all_reduce", "-n", "3", "--device", "cpu", "-b", "4kb", "-e", "1M", "-f", "16"
    )
    assert [row["bytes"] for row in rows] == [4096, 65536, 1048576]
    for row in rows:
        assert row["wrong"] == 0
        assert row["algbw_gbs"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3)
        assert row["busbw_gbs"] == pytest.approx(row["algbw_gbs"] * 4 / 3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_other_collective_is_exact_and_sized_as_in_nccl_tests(device):
    # The count, op, root and bus factor for 300,004 bytes on 3 ranks.
    conventions = {
        "reduce": (75001, "sum", 0, 1),
        "broadcast": (75001, "none", 0, 1),
        "all_gather": (25000, "none", -1, 2 / 3),
        "reduce_scatter": (25000, "sum", -1, 2 / 3),
        "all_to_all": (25000, "none", -1, 2 / 3),
        "gather": (25000, "none", 0, 2 / 3),
        "scatter": (25000, "none", 0, 2 / 3),
        "sendrecv": (75001, "none", -1, 1),
    }

    def sweep(comm):
        rows = {}
        for name in conventions:
            series = plan_series(name, comm.size, "float32", "sum", [12, 300_004])
            plan = Plan(name, device, series, iterations=2, warmup=1, graph=False, as_json=True)
            rows[name] = list(_Sweep(comm, plan).rows())
        return rows

    for name, (small, large) in harness.run(3, sweep)[0].items():
        assert (small.wrong, large.wrong) == (0, 0), name
        factor = pytest.approx(large.in_place.busbw_gbs / large.in_place.algbw_gbs)
        assert (large.count, large.op, large.root, factor) == conventions[name]
        assert large.bytes == (300_000 if large.count == 25000 else 300_004)


def test_with_no_gpu_it_takes_the_cpu_and_prints_the_columns_of_nccl_tests():
    result = bench("-n", "2", "-e", "32", *QUICK, env=NO_GPU)
    assert result.returncode == 0, result.stderr
    assert "using the CPU" in result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [
        [str(size), str(size // 4), "float32", "sum", "-1"] for size in (8, 16, 32)
    ]
    assert all(len(row) == 13 and row[8] == row[12] == "0" for row in rows)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_type_and_op_is_exact(device):
    # On the GPU each pair may cost a compilation, and the kernels have tests of their own.
    selection = ["-d", "all", "-o", "all" if device == "cpu" else "sum"]
    rows = json_rows("-n", "3", "--device", device, *selection, "-b", "1000", "-e", "1000")
    assert {"bfloat16", "bool", "complex64", "uint64"} <= {row["type"] for row in rows}
    assert not any(row["wrong"] for row in rows)


def test_ranks_that_hold_other_data_than_expected_fail_the_run(tmp_path):
    # A start-up file gives rank 1 other random numbers, so no rank's sum is the one it expects.
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    import numpy.random as random\n"
        "    seeded = random.default_rng\n"
        "    random.default_rng = lambda seed: seeded(seed + 100)\n"
    )
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = bench("--device", "cpu", "--json", "-b", "1K", "-e", "1K", env={"PYTHONPATH": path})
    assert result.returncode == 1
    assert json.loads(result.stdout)[0]["wrong"] > 0
    assert "differ from the NumPy loop" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["all_sort"], "unknown collective 'all_sort'"),
        (["-b", "4Q"], "'4Q' is not a size"),
        (["-b", "2M", "-e", "1M"], "-b 2 MiB is more than -e 1 MiB"),
        (["-e", "2"], "holds one element"),
        (["gather", "-n", "3", "-e", "8"], "one element for each of 3 ranks"),
        (["-d", "float8"], "unknown type 'float8'"),
        (["-d", "int32", "-o", "avg"], "int32 has no op 'avg'"),
        (["--device", "cpu", "--graph"], "--graph needs a GPU"),
    ],
)
def test_bad_flags_name_their_cause(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["clique", "bench", *arguments])
    with pytest.raises(SystemExit) as stop:
        main()
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert cause in printed.err


def test_asking_for_a_gpu_that_is_not_there():
    result = bench("--device", "cuda", env=NO_GPU)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--device cuda needs a GPU" in result.stderr


def test_a_missing_daemon_is_a_message(tmp_path):
    result = bench("--device", "cpu", "-e", "8", env={"CLIQUE_DIR": str(tmp_path)})
    assert result.returncode == 1
    assert "DaemonError" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags", [[], ["--graph"], pytest.param(["--mps", "--graph"], marks=needs_mps)], ids=" ".join
)
def test_with_a_gpu_it_takes_the_gpu(flags):
    rows = json_rows("-n", "2", *flags, "-b", "16", "-e", "4M", "-f", "64")
    assert [(row["device"], row["wrong"]) for row in rows] == [("cuda", 0)] * 4

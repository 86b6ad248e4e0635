"""The host protocol's memory order, which x86 hides: under ThreadSanitizer, and on aarch64."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from clique_proto import layout

CSRC = Path(__file__).parents[2] / "kernels" / "clique_kernels" / "csrc"
DRIVER = Path(__file__).parent / "driver.cpp"
FLAGS = [
    "-std=c++20",
    "-pthread",
    "-ffp-contract=off",
    "-DCLIQUE_ISA=baseline",
    "-Wno-psabi",
    "-I.",
]
SCENARIOS = ["all_reduce", "pieces", "symmetric", "mail"]
PROTOCOL = ["driver.cpp", "simd/loops.cpp", "core/block.cpp", "core/steps.cpp", "core/call_log.cpp"]
PROTOCOL += [
    f"shm/{name}.cpp"
    for name in ["all_reduce", "direct_collectives", "direct_reads", "symmetric", "p2p_ring"]
]
ORDERS = ["ACQUIRE", "RELEASE"]


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def run(command, directory):
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=150)


def copy_sources(directory):
    shutil.copytree(CSRC, directory, dirs_exist_ok=True)
    shutil.copy(DRIVER, directory)
    (directory / "layout.h").write_text(layout.c_header())
    return directory


def compile_all(compiler, sources, directory):
    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(lambda name: run([*compiler, *FLAGS, "-c", name], directory), sources):
            assert done.returncode == 0, done.stderr


def link(compiler, directory):
    done = run([*compiler, "-pthread", *directory.glob("*.o"), "-o", "driver"], directory)
    assert done.returncode == 0, done.stderr


TSAN = ["g++", "-fsanitize=thread"]
# Older runtimes cannot start under the wider address randomisation of newer kernels.
UNRANDOMISED = ["setarch", "-R"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    need("g++", "setarch")
    directory = copy_sources(tmp_path_factory.mktemp("tsan"))
    (directory / "empty.cpp").write_text("int main() {}")
    if any(
        run(c, directory).returncode for c in ([*TSAN, "empty.cpp"], [*UNRANDOMISED, "./a.out"])
    ):
        pytest.skip("ThreadSanitizer does not run here")
    # The orders become variables, so that one build can show what each of them prevents.
    atomics = directory / "core" / "atomics.h"
    source = atomics.read_text()
    for order in ORDERS:
        variable = (
            f'inline int {order} = getenv("WEAK_{order}") ? __ATOMIC_RELAXED : __ATOMIC_{order};'
        )
        source = f"#include <cstdlib>\n{variable}\n{source.replace(f'__ATOMIC_{order}', order)}"
    atomics.write_text(source)
    compile_all(TSAN, PROTOCOL, directory)
    link(TSAN, directory)
    return directory


@pytest.mark.parametrize("scenario", [*SCENARIOS, "closing"])
def test_flag_is_never_visible_before_its_data(sanitized, scenario):
    done = run([*UNRANDOMISED, "./driver", scenario], sanitized)
    assert (done.returncode, done.stdout) == (0, "exact\n"), done.stderr


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_sanitizer_objects_to_a_weaker_order(sanitized, scenario, order):
    settings = ["env", "TSAN_OPTIONS=halt_on_error=1:symbolize=0", f"WEAK_{order}=1"]
    done = run([*settings, *UNRANDOMISED, "./driver", scenario], sanitized)
    assert "ThreadSanitizer: data race" in done.stderr


def test_host_sources_build_and_run_on_aarch64(tmp_path):
    compiler = ["aarch64-linux-gnu-g++", "-O1", "-Wall", "-Wextra", "-Werror"]
    need(compiler[0], "qemu-aarch64")
    sources = ["simd/instruction_sets.cpp", "core/watchdog.cpp", *PROTOCOL]
    compile_all(compiler, sources, copy_sources(tmp_path))
    link([*compiler, "-static"], tmp_path)
    done = run(["qemu-aarch64", "./driver", *SCENARIOS], tmp_path)
    assert (done.returncode, done.stdout) == (0, "exact\n"), done.stderr

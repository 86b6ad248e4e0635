"""Runs torch's own distributed tests for Gloo, as they are, with Clique in Gloo's place.

    python tests/support/torch_suite.py [--gpu] [--part I/N] [PATTERN...]

A test that fails is run again on Gloo itself. The exit status is 1 if Gloo passes one, unless it is
among those that check Gloo's wording. Tests that want a GPU for each rank get the CPU, or with
--gpu the first GPU. torch's tests need `expecttest`.
"""

import argparse
import collections
import contextlib
import fnmatch
import functools
import os
import sys
import tempfile
import unittest
from datetime import timedelta

import harness
import torch_ranks

RANKS = 3  # the least that has subgroups
WORDING = {
    # Clique raises in time, and names the late ranks in its own words.
    "test_barrier_timeout_full_group",
    "test_barrier_timeout_group",
    "test_monitored_barrier_failure_order",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
    "test_monitored_barrier_wait_all_ranks",
    # DDP's log would read Gloo's own fields if it were told that name.
    "test_ddp_logging_data_cpu",
}
_SECONDS = 60
_FACTORIES = ["tensor", "empty", "full", "zeros", "zeros_like", "ones", "eye", "arange"]
_FACTORIES += ["rand", "randn", "randint"]


@functools.cache
def load():
    """torch's module of tests, and the class that has them."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS))
    import torch
    from torch.testing._internal import common_distributed as common
    from torch.testing._internal import common_utils

    def ungated(test):
        return functools.wraps(test)(lambda *arguments: test(*arguments))

    common.skip_if_no_gpu = common.skip_if_small_worldsize = ungated
    common.skip_if_lt_x_gpu = lambda *_, **__: ungated
    common.init_multigpu_helper = lambda size, _: {rank: [rank] for rank in range(size)}
    torch.manual_seed(seed := 1234)  # the module makes models, which must be alike on all ranks
    common_utils.SEED = seed
    from torch.testing._internal.distributed import distributed_test as module

    bases = (module.TestDistBackend, module.DistributedTest._DistTestBase)
    return module, type("Tests", bases, {"world_size": RANKS})


def names():
    """Of the tests that torch has for Gloo."""
    tests = load()[1]
    found = (name for name in dir(tests) if name.startswith("test_"))
    return [name for name in found if not hasattr(getattr(tests, name), "__unittest_skip__")]


@functools.cache
def _put_every_gpu_on(device):
    """Changes this process for good."""
    import torch

    def move(value):
        is_gpu = type(value) is int or (
            isinstance(value, str | torch.device) and "cuda" in f"{value}"
        )
        return torch.device(device) if is_gpu else value

    def redirect(owner, name, moved):
        """Moves the keyword `device`, and the arguments in the slice."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*arguments, **options):
            arguments = list(arguments)
            arguments[moved] = map(move, arguments[moved])
            if "device" in options:
                options["device"] = move(options["device"])
            return original(*arguments, **options)

        setattr(owner, name, call)

    for name in _FACTORIES:
        redirect(torch, name, slice(0))
    for owner in (torch.Tensor, torch.nn.Module):
        redirect(owner, "to", slice(1, 2))
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor.to(device, copy=tensor.is_cpu)
    torch.nn.Module.cuda = lambda module, *_, **__: module.to(device)
    for name in ("set_device", "synchronize", "current_stream"):
        if device == "cpu":
            setattr(torch.cuda, name, lambda *_, **__: None)
        else:
            redirect(torch.cuda, name, slice(1))
    if device == "cpu":
        torch.cuda.current_device = lambda: torch.distributed.get_rank()
    parallel = torch.nn.parallel.DistributedDataParallel
    initialise = parallel.__init__

    def on_the_device(self, module, device_ids=None, output_device=None, *arguments, **options):
        device_ids = [0] if device_ids and device != "cpu" else None
        initialise(self, module, device_ids, None, *arguments, **options)

    parallel.__init__ = on_the_device


@functools.cache
def _replace_gloo():
    from _clique_autoload.replace import replace_backends

    os.environ["CLIQUE_REPLACE"] = "gloo"
    replace_backends("gloo")


def _take_part(rank, name, backend, device, directory):
    """Whether the test ran, and did not skip."""
    import torch
    import torch.distributed as dist
    from torch.testing._internal.common_utils import set_rng_seed

    module, tests = load()
    _put_every_gpu_on(device)
    if backend == "clique":
        _replace_gloo()
    module.INIT_METHOD = f"file://{directory}/second-store"
    os.environ.update(TEMP_DIR=directory, INIT_METHOD=module.INIT_METHOD)
    module.Barrier.barrier_id = 0
    case = tests(name)
    case.rank, case.file_name = rank, f"{directory}/store"
    timeout = timedelta(seconds=module.CUSTOM_PG_TIMEOUT.get(name, _SECONDS))
    dist.set_debug_level_from_env()
    torch.set_default_dtype(torch.float32)
    dist.init_process_group("gloo", case.init_method, timeout, RANKS, rank)
    try:
        assert (type(dist.group.WORLD) is dist.ProcessGroup) == (backend == "gloo")
        set_rng_seed()
        getattr(case, name)()
        case._barrier(wait_for=RANKS, timeout=_SECONDS // 3)
    except unittest.SkipTest:
        return False
    except SystemExit as stop:
        if stop.code not in [skip.exit_code for skip in module.TEST_SKIPS.values()]:
            raise
        return False
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
    return True


def run(name, backend="clique", ranks=None):
    """Raises if the test fails, and says whether it ran. Given `ranks`, it is on the GPU."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        for folder in ("barrier", "test_dir"):
            os.mkdir(f"{directory}/{folder}")
        device = "cuda:0" if ranks else "cpu"
        part = torch_ranks.case("torch_suite", "_take_part", name, backend, device, directory)
        options = {
            "ranks": ranks,
            "seconds": max(_SECONDS, load()[0].CUSTOM_PG_TIMEOUT.get(name, 0)),
            "prepare": torch_ranks.case("torch_suite", "load"),
        }
        return all(torch_ranks.run(RANKS, part, **options))


def is_stuck(error):
    """Whether the ranks cannot go on to another test."""
    return "it hangs" in str(error) or "Died(" in str(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--part", default="1/1", metavar="I/N", help="every Nth test from the Ith")
    options = parser.parse_args()
    first, step = map(int, options.part.split("/"))
    chosen = [name for name in names() if any(fnmatch.fnmatch(name, p) for p in options.patterns)]
    harness.context.set_forkserver_preload([*harness.PRELOAD, "torch"])
    pools, counts = {}, collections.Counter()

    def attempt(name, backend):
        if options.gpu and backend not in pools:  # CUDA takes long to start, so ranks are kept
            pools[backend] = harness.Ranks(RANKS)
        try:
            return "passes" if run(name, backend, pools.get(backend)) else "skips"
        except AssertionError as error:
            print(f"{name} on {backend}: {error}", file=sys.stderr)
            if options.gpu and is_stuck(error):
                pools.pop(backend).close()
            return None

    with contextlib.ExitStack() as stack:
        os.environ["CLIQUE_DIR"] = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="clique-")
        )
        stack.enter_context(harness.daemon(os.environ["CLIQUE_DIR"]))
        stack.callback(lambda: [ranks.close() for ranks in pools.values()])
        for name in chosen[first - 1 :: step]:
            if not (verdict := attempt(name, "clique")):
                verdict = "checks Gloo's wording" if name in WORDING else "FAILS"
                if verdict == "FAILS" and attempt(name, "gloo") != "passes":
                    verdict = "fails on Gloo too"
            counts[verdict] += 1
            print(f"{name}: {verdict}", flush=True)
    print("; ".join(f"{verdict}: {count}" for verdict, count in counts.items()))
    return int("FAILS" in counts)


if __name__ == "__main__":
    sys.exit(main())

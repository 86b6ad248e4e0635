"""Fresh ranks that have torch imported: they are forked from one process that has done it."""

import atexit
import functools
import importlib.metadata
import importlib.util
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from unittest import mock

import pytest

import harness

ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
_RELEASE = next((each.version for each in importlib.metadata.distributions(name="torch")), "0.0")
needs_torch_2_14 = pytest.mark.skipif(
    [int(part) for part in _RELEASE.split(".")[:2]] < [2, 14], reason="needs torch 2.14"
)


@functools.cache
def _parent():
    parent = harness.Ranks(1, env=ENV)
    atexit.register(parent.close)
    return parent


def run(size, function, *, env=None, deaths=(), seconds=120, ranks=None, prepare=None):
    """What `function(rank)` returns on each rank. GPU tests bring their own `ranks`, since some
    of torch's modules start CUDA as they are imported, and then no fork can use it.
    Otherwise `prepare()` runs first, in the process that the ranks are forked from."""
    if ranks:

        def with_variables(rank):
            with mock.patch.dict(os.environ, ENV | (env(rank) if env else {})):
                return function(rank)

        ranks.start_raw(with_variables)
        return ranks.results(deaths=deaths, seconds=seconds)

    def fork_ranks(_):
        import torch._dynamo  # an optimiser imports it
        import torch.distributed.fsdp
        import torch.distributed.tensor.parallel  # noqa: F401

        if prepare:
            prepare()
        harness.context = multiprocessing.get_context("fork")
        with harness.Ranks(size, env=env) as ranks:
            ranks.start_raw(function)
            return ranks.results(deaths=deaths, seconds=seconds)

    _parent().start_raw(fork_ranks)
    return _parent().results(seconds=seconds + 50)[0]


def in_group(size, function, *, timeout=60, **options):
    """What `function()` returns on each rank of a default process group with our backend."""
    with tempfile.TemporaryDirectory() as directory:

        def member(rank):
            import torch.distributed as dist

            store = dist.FileStore(f"{directory}/store", size)
            patience = timedelta(seconds=60)
            dist.init_process_group(
                "clique", store=store, rank=rank, world_size=size, timeout=patience
            )
            dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
            result = function()
            dist.destroy_process_group()
            return result

        return run(size, member, **options)


def case(module, name, *arguments):
    """A function of a module that only the ranks need import."""
    return lambda *more: getattr(__import__(module), name)(*more, *arguments)


def every(checks, *arguments):
    """Makes all the checks, so that one run reports every failure."""
    failures = []
    for check in checks:
        try:
            check(*arguments)
        except (Exception, pytest.fail.Exception):
            failures.append(traceback.format_exc())
    assert not failures, "\n".join(failures)

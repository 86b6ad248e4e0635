import ctypes
import functools
import importlib.util
import os
import signal
import tempfile
import zlib
from unittest import mock

import pytest
from hypothesis import settings

import clique_client as clique
import harness
import nodes
import torch_ranks

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
# A shell starts its background jobs deaf to Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


def left_out_on_two_nodes(items, runs_all):
    """The sample has one case of each test that is not slow there: always the same."""
    spread = [
        i for i in items if hasattr(i, "callspec") and i.callspec.params.get("node_count") == 2
    ]
    kept = [item for item in spread if not item.get_closest_marker("one_node")]
    if not runs_all:
        kept.sort(key=lambda item: zlib.crc32(item.name.encode()))
        quick = (item for item in kept if not item.get_closest_marker("slow_on_two_nodes"))
        kept = {item.function: item for item in quick}.values()
    return set(spread) - set(kept)


@functools.cache
def has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0 and importlib.util.find_spec("cupy") is not None


def pytest_addoption(parser):
    parser.addoption("--all-on-two-nodes", action="store_true", help="and not just a sample")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_on_two_nodes: there it needs --all-on-two-nodes")
    config.addinivalue_line("markers", "one_node(reason): is not also run on two nodes")


def pytest_collection_modifyitems(config, items):
    left_out = left_out_on_two_nodes(items, config.getoption("--all-on-two-nodes"))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    on_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if on_gpu and has_gpu():
        harness.context.set_forkserver_preload([*harness.PRELOAD, "cupy", "torch"])
        return
    for item in on_gpu:
        item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and CuPy"))


@pytest.fixture(scope="session", autouse=True)
def shared_daemon():
    """The daemon of every test that does not start its own."""
    with (
        tempfile.TemporaryDirectory(prefix="clique-") as directory,
        harness.daemon(directory) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("CLIQUE_DIR", directory)
        # The fork server finds the modules that it preloads through this.
        patch.setenv("PYTHONPATH", os.path.dirname(harness.__file__), prepend=os.pathsep)
        yield process


@pytest.fixture(autouse=True)
def own_environment():
    """`init` reads the launchers' variables, so those that a test sets must not reach the next."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def cluster(shared_daemon):
    """Three nodes, of which the first has the shared daemon."""
    with nodes.started(3) as started:
        yield started


ON_TWO_NODES = pytest.param(2, id="2-nodes", marks=torch_ranks.needs_torch)


@pytest.fixture(scope="module", params=[pytest.param(1, id="1-node"), ON_TWO_NODES])
def node_count(request):
    """A test that uses this, or one of the next three, runs on one node and then on two."""
    return request.param


@pytest.fixture(scope="module")
def Ranks(request, node_count):
    if node_count == 1:
        return harness.Ranks
    return functools.partial(nodes.Spread, request.getfixturevalue("cluster"))


@pytest.fixture
def run(Ranks):
    def run(size, function, *, threads=1, **options):
        with Ranks(size, threads=threads) as ranks:
            return ranks.run(function, **options)

    return run


@pytest.fixture
def name(node_count):
    return clique.unique_id() if node_count == 1 else nodes.unique_id()

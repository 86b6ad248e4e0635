import ctypes
import functools
import importlib.util
import os
import signal
import tempfile

import pytest
from hypothesis import settings

import harness

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
# A shell starts its background jobs deaf to Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@functools.cache
def has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0 and importlib.util.find_spec("cupy") is not None


def pytest_collection_modifyitems(items):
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

from concurrent.futures import ThreadPoolExecutor

import pytest

import reference
from gpu_tools import architecture, placed


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Compiles in parallel what the ranks would otherwise compile one program at a time."""
    from clique_client._core.dtypes import OPS, code_of
    from clique_kernels import compiler
    from clique_proto.layout import DType, Op

    codes = [(DType.NONE, Op.NONE), *((code_of(t), OPS[op]) for t, op in reference.REDUCTIONS)]
    programs = {compiler.COMMON, *(compiler.reduction(*pair) for pair in codes)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(compiler.cubin_path, programs, [architecture()] * len(programs)))


@pytest.fixture(scope="module")
def _pool(request):
    """CUDA contexts are slow to make, so the tests of a module share their processes."""
    with placed(*request.param) as start:
        current = [start()]
        yield current, start


@pytest.fixture
def ranks(_pool):
    current, start = _pool
    if not current[0].sound:
        current[0].close()
        current[0] = start()
    return current[0]

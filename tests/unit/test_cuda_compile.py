"""Every CUDA kernel compiles with NVRTC, which needs no GPU and no toolkit."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import reference
from clique_client._core.dtypes import OPS, code_of
from clique_kernels import compiler
from clique_proto.layout import DType, Op

pytest.importorskip("cuda.bindings.nvrtc", reason="needs cuda-bindings and NVRTC")
COPY = compiler.reduction(DType.NONE, Op.NONE)


def test_every_kernel_compiles_for_every_type_and_op():
    programs = {compiler.reduction(code_of(t), OPS[op]) for t, op in reference.REDUCTIONS}
    jobs = [(program, 90) for program in {compiler.COMMON, COPY, *programs}]
    jobs += [(program, arch) for program in (compiler.COMMON, COPY) for arch in (75, 100)]
    own = (compiler.MESSAGES, compiler.ENCODED_ALL_REDUCE, compiler.EXPERTS)
    own += tuple(map(compiler.norm, (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)))
    jobs += [(program, arch) for program in own for arch in (75, 90)]
    with ThreadPoolExecutor(2) as pool:
        cubins = list(pool.map(lambda job: compiler.compile_program(*job), jobs))
    for (program, _), cubin in zip(jobs, cubins, strict=True):
        assert all(f".text.{name}\0".encode() in cubin for name in program.kernels)
    sources = {path.name for path in Path(compiler.__file__).with_name("cuda").glob("*.cu")}
    assert sources == {name for program, _ in jobs for name in program.files}


@pytest.mark.parametrize("writable", [True, False])
def test_cubins_are_cached_or_else_kept_in_memory(tmp_path, monkeypatch, writable):
    monkeypatch.setenv("CLIQUE_CACHE_DIR", str(tmp_path) if writable else "/dev/null/cache")
    path = Path(compiler.cubin_path(compiler.COMMON, 90))
    assert path.read_bytes().startswith(b"\x7fELF")
    assert (path.parent == tmp_path) == writable
    if writable:
        made = path.stat().st_mtime_ns
        assert Path(compiler.cubin_path(compiler.COMMON, 90)).stat().st_mtime_ns == made


def test_an_unknown_gpu_is_a_clear_error():
    with pytest.raises(compiler.CompileError, match="sm_12345"):
        compiler.compile_program(compiler.COMMON, 12345)

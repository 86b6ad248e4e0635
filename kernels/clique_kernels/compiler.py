"""Compiles the CUDA kernels with NVRTC, and keeps the cubins on disk.

CuPy's own compilation adds `-ftz=true`, which would flush subnormals.
"""

import fcntl
import functools
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clique_kernels import shapes
from clique_proto import layout, linux
from clique_proto.layout import DType, Op


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Program:
    files: tuple[str, ...]
    kernels: tuple[str, ...]
    defines: tuple[str, ...] = ()


COMMON = Program(
    ("barrier.cu", "strided.cu", "transfer.cu"),
    ("barrier_only", "enter", "gate_check", "gate_release", "strided", "transfer"),
)
MESSAGES = Program(("logfmt.cu",), ("encode", "decode"))
ENCODED_ALL_REDUCE = Program(("encoded_all_reduce.cu",), ("contribute", "add_up", "deliver"))
EXPERTS = Program(
    ("dispatch.cu", "combine.cu"), ("post_tokens", "route", "collect", "post_answers", "weigh")
)

_SAME_BITS = {DType.COMPLEX64: DType.FLOAT32, DType.COMPLEX128: DType.FLOAT64}
_UNSIGNED = {
    DType.INT8: DType.UINT8,
    DType.INT16: DType.UINT16,
    DType.INT32: DType.UINT32,
    DType.INT64: DType.UINT64,
}
_LOGIC = {Op.SUM: Op.OR, Op.MAX: Op.OR, Op.PROD: Op.AND, Op.MIN: Op.AND}


def reduction(dtype: DType, op: Op) -> Program:
    """The kernels for a type and op; with no op, for moving bytes. Equal arithmetic is shared."""
    if op is Op.NONE:
        dtype, op = DType.UINT32, Op.OR
    elif dtype is DType.BOOL:
        op = _LOGIC.get(op, op)
    elif op in (Op.AND, Op.OR, Op.XOR):
        dtype = DType.UINT32
    elif op in (Op.SUM, Op.PROD):
        dtype = _UNSIGNED.get(dtype, dtype)
    return Program(
        ("push.cu", "one_shot.cu", "two_shot.cu"),
        ("push", "one_shot", "two_shot", "move"),
        (f"CLIQUE_DTYPE=DType::{_SAME_BITS.get(dtype, dtype).name}", f"CLIQUE_OP=Op::{op.name}"),
    )


def norm(dtype: DType) -> Program:
    defines = (f"CLIQUE_DTYPE=DType::{dtype.name}", "CLIQUE_OP=Op::SUM")
    return Program(("push_norm.cu", "norm.cu"), ("push_norm", "norm_rows"), defines)


def cubin_path(program: Program, architecture: int) -> str:
    """A file with the program's cubin. It is in memory if no cache directory can be written."""
    key = repr((program, _options(program, architecture), _sources_digest()))
    name = f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    try:
        return _cached(_cache_directory() / name, program, architecture)
    except (OSError, RuntimeError) as error:
        if isinstance(error, CompileError):
            raise
    fd = linux.memfd_create(name)  # never closed: CuPy loads it by path, once for each device
    with open(fd, "wb", closefd=False) as file:
        file.write(compile_program(program, architecture))
    return f"/proc/self/fd/{fd}"


def compile_program(program: Program, architecture: int) -> bytes:
    from cuda.bindings import nvrtc

    def checked(result: tuple[Any, ...]) -> Any:
        if result[0]:
            raise CompileError(f"NVRTC failed with {result[0].name}")
        return result[-1]

    names, texts = zip(*((name.encode(), text) for name, text in _sources().items()), strict=True)
    main = "".join(f'#include "{name}"\n' for name in program.files).encode()
    try:
        unit = checked(nvrtc.nvrtcCreateProgram(main, b"clique.cu", len(names), texts, names))
    except RuntimeError as error:
        raise CompileError(f"NVRTC cannot be loaded: {error}") from error
    try:
        options = [option.encode() for option in _options(program, architecture)]
        if nvrtc.nvrtcCompileProgram(unit, len(options), options)[0]:
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(unit)))
            checked(nvrtc.nvrtcGetProgramLog(unit, log))
            raise CompileError(f"cannot compile for sm_{architecture}:\n{log[:-1].decode()}")
        cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(unit)))
        checked(nvrtc.nvrtcGetCUBIN(unit, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(unit)


def _cached(path: Path, program: Program, architecture: int) -> str:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Ranks miss together. One compiles, and the others find its file.
        with open(path.with_suffix(".lock"), "wb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial = path.with_suffix(f".{os.urandom(4).hex()}")
                partial.write_bytes(compile_program(program, architecture))
                partial.replace(path)
    return str(path)


def _cache_directory() -> Path:
    if directory := os.environ.get("CLIQUE_CACHE_DIR"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "clique"


def _options(program: Program, architecture: int) -> list[str]:
    return [
        f"--gpu-architecture=sm_{architecture}",
        "--std=c++17",
        "--ftz=false",
        "--fmad=false",
        "--prec-div=true",
        "--prec-sqrt=true",
        *(f"-D{define}" for define in program.defines),
    ]


@functools.cache
def _sources() -> dict[str, bytes]:
    files = sorted((Path(__file__).parent / "cuda").glob("*.cu*"))
    made = {"layout.h": layout.c_header().encode(), "shapes.h": shapes.c_header().encode()}
    return made | {f.name: f.read_bytes() for f in files}


@functools.cache
def _sources_digest() -> str:
    return hashlib.sha256(b"".join(_sources().values())).hexdigest()

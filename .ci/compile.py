"""Compiles every CUDA source with whichever NVRTC is installed."""

from clique_kernels import compiler
from clique_proto.layout import DType, Op

PROGRAMS = (
    compiler.COMMON,
    compiler.MESSAGES,
    compiler.ENCODED_ALL_REDUCE,
    compiler.EXPERTS,
    compiler.norm(DType.BFLOAT16),
    compiler.reduction(DType.NONE, Op.NONE),
    compiler.reduction(DType.BFLOAT16, Op.AVG),
)
for program in PROGRAMS:
    print(*program.files, len(compiler.compile_program(program, 90)), "B")

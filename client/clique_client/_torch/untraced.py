"""Keeps torch.compile out of the backend."""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)
_SKIP = eval_frame._FrameAction.SKIP


def untraced(cls: Class) -> Class:
    """Dynamo neither inlines the methods, nor compiles their frames or those that they call.
    `torch.compiler.disable` would do the same, for microseconds a call and a slow import."""
    for method in filter(inspect.isfunction, vars(cls).values()):
        method._torchdynamo_disable = True  # type: ignore[attr-defined]
        eval_frame.set_code_exec_strategy(
            method.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
        )
    return cls

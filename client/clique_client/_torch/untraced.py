"""Keeps torch.compile out of the backend."""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

T = TypeVar("T")
_SKIP = eval_frame._FrameAction.SKIP


def untraced(subject: T) -> T:
    """For a function, or a class's methods. Dynamo neither inlines them, nor compiles their frames
    or those that they call. `torch.compiler.disable` would do the same, for microseconds a call
    and a slow import."""
    candidates = vars(subject).values() if inspect.isclass(subject) else [subject]
    for function in filter(inspect.isfunction, candidates):
        function._torchdynamo_disable = True  # type: ignore[attr-defined]
        eval_frame.set_code_exec_strategy(
            function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP)
        )
    return subject

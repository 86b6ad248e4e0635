"""The result of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """`absent` is something that the node may well do without, and `warning` slows or limits it."""

    check: str
    outcome: Literal["ok", "absent", "warning", "failed"]
    detail: str
    remedy: str = ""

"""The daemon's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from clique_daemon._state.limits import Limits


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """The host is never implied: listening on every interface has to be asked for."""
        host, _, port = text.rpartition(":")
        if not (host and port.isdecimal() and int(port) < 1 << 16):
            raise ValueError(f"{text!r} is not HOST:PORT, like 127.0.0.1:7420 or [::1]:7420")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    directory: Path
    idle_exit: float
    stall_seconds: float
    limits: Limits
    health_address: Address | None
    metrics_address: Address | None

"""The errors that users catch."""

from collections.abc import Iterable

CLOSED = "the communicator is closed"
FORKED = "the communicator belongs to the process that this one was forked from"


class CliqueError(RuntimeError):
    """The base of every error of Clique's own."""


class _CulpritError(CliqueError):
    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: list[int] = sorted(ranks)


class PeerLostError(_CulpritError):
    """The ranks in `ranks` died, or left while others still needed them."""


class CollectiveTimeoutError(_CulpritError):
    """The ranks in `ranks` did not arrive within the timeout."""


class MismatchError(CliqueError):
    """Two ranks made different calls. The message has both."""


class AbortedError(CliqueError):
    """A rank called `abort`, or could not finish a call."""


class UnsupportedError(CliqueError):
    """This machine or this release cannot do what was asked."""


class DaemonError(CliqueError):
    """The daemon cannot be reached, or refused."""


class ResourceError(CliqueError, OSError):
    """The process has run out of descriptors, threads or address space. The message names the
    limit."""

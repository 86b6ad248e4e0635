"""LogFMT-10: a lossy wire format for bfloat16, with a sign and a 9-bit logarithmic code a value.

`encode` and `decode` work where the array is, and return the kind of array that they were
given. On the GPU they run on its library's current stream and wait for it, since a message's
length depends on the data.
"""

from collections.abc import Callable
from typing import Any

from clique_client._calls import codec_options
from clique_client._calls.codec_options import LogFMT10
from clique_client._ops.logfmt import decode, encode

__all__ = ["LogFMT10", "ddp_hook", "decode", "encode"]


def ddp_hook(codec: str | LogFMT10 = "logfmt10") -> Callable[[Any, Any], Any]:
    """A hook for `DistributedDataParallel.register_comm_hook` that averages gradients as bfloat16
    with the codec. Its state is a `Communicator`, a process group with the clique backend, or None
    for the default group."""
    from clique_client._torch import ddp_hook

    return ddp_hook.make(codec_options.parse(codec))

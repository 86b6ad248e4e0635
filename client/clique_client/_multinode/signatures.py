"""A call's signature across nodes, where a root may be any of very many ranks."""

import ctypes
import dataclasses
import struct
from types import SimpleNamespace
from typing import cast

from clique_client._calls import failure_report
from clique_client._calls.call import Call
from clique_proto.layout import ANY_RANK, Signature

ANY = -1  # as the peer of a recv
_ROOT = struct.Struct("q")
SIGNED_BYTES = _ROOT.size + ctypes.sizeof(Signature)


def sign(call: Call, number: int, root: int | None = None) -> bytes:
    rootless = dataclasses.replace(call, root=0) if call.root else call
    return _ROOT.pack(call.root if root is None else root) + rootless.signature(number)


def describe(signed: bytes) -> str:
    signature = Signature.from_buffer_copy(signed, _ROOT.size)
    fields = {field[0]: getattr(signature, field[0]) for field in Signature._fields_}
    (root,) = _ROOT.unpack_from(signed)
    fields["root"] = ANY_RANK if root == ANY else str(root)  # here ANY_RANK is a rank too
    return failure_report.describe(cast(Signature, SimpleNamespace(**fields)))


def difference(rank: int, signed: bytes, peer: int, theirs: bytes) -> str:
    return f"rank {rank} made {describe(signed)}, but rank {peer} made {describe(theirs)}"

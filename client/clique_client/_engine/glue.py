"""What the extension asks Python for while it checks a call (`calls/call_desc.cpp`): whatever is
rare, or is the wording of an error."""

import sys
from typing import Any, NoReturn

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._calls import checks, codec_options
from clique_client._calls.call import Call, digest
from clique_client._core import dtypes
from clique_client._core.errors import UnsupportedError
from clique_client._engine import norm
from clique_client._gpu import encoded_all_reduce
from clique_kernels import _host
from clique_proto.layout import ANY_RANK, Collective, DType

_HOST = -1  # as a device's number

view = _arrays.view
default_stream = _arrays.default_stream
stream_handle = _arrays.stream_handle
writable = checks.writable
axes = checks.axes
fp8_result = norm.fp8_result


def fields(array: object) -> tuple[Any, ...]:
    """Of an array that the extension cannot read by itself: see `Array::read_view`."""
    view = _arrays.view(array)
    dtype = view.dtype
    code = dtypes.code_of(dtype)
    is_other = code is DType.OTHER
    return (
        view,
        view.shape,
        view.address,
        dtype.itemsize,
        int(code),
        digest(str(dtype)) if is_other else 0,
        _HOST if view.device is None else view.device,
        view.strides is None,
        is_other and view.device is None and dtypes.has_gaps(dtype),
        view.producer,
    )


def device(value: object) -> int:
    number = checks.device(value)
    return _HOST if number is None else number


def codec(value: object, view: View, op: object) -> int:
    code = codec_options.code(codec_options.parse(value))
    codec_options.check_reduction(view, op)
    return code


def refuse_reduction(view: View, op: object) -> NoReturn:
    raise dtypes.why_not(view.dtype, op)


def recv_from_any(x: object, tag: object) -> Call:
    target, _, _, _, code, type_digest, device, *_ = fields(x)
    if device != _HOST:
        raise UnsupportedError("only a host array can be received from any source: give the source")
    checks.writable(target, "x")
    made = Call(Collective.RECV, None, DType(code), root=ANY_RANK, tag=checks.tag(tag))
    made.count, made.digest, made.target = target.count, type_digest, target
    made.sends, made.result = (target.nbytes,), x
    return made


def call(
    signature: bytes,
    root: int,
    device: int,
    source: View | None,
    target: View | None,
    sends: tuple[int, ...],
    receives: tuple[int, ...],
    result: object,
    epilogue: _host.Norm | None,
) -> Call:
    made = Call.signed(signature)
    made.root, made.device, made.result = (
        root or made.root,
        None if device == _HOST else device,
        result,
    )
    made.source, made.target, made.sends, made.receives = source, target, sends, receives
    if made.codec and source and target:
        made.on_gpu = encoded_all_reduce.procedure(source, target, made.op, made.codec)
    if epilogue:
        made.residual = _arrays.view(epilogue.residual)
        made.then = norm.after_the_sum(epilogue, made.device, made.dtype)
    return made


_host.set_glue(sys.modules[__name__])

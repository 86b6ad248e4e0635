"""The public face of an expert exchange: it checks the arguments and makes the outputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from clique_client import _arrays
from clique_client._arrays import View
from clique_client._arrays.blank import blank, e4m3_type
from clique_client._calls import checks, codec_options
from clique_client._calls.call import Call, Procedure
from clique_client._calls.refusals import collective
from clique_client._communicator import Communicator
from clique_client._core import dtypes
from clique_client._core.errors import UnsupportedError
from clique_client._ops.experts.on_gpu import OnGpu
from clique_client._ops.experts.on_host import OnHost
from clique_client._ops.experts.parts import Outputs, Routing
from clique_kernels import compiler
from clique_kernels.exchange import Layout
from clique_kernels.shapes import GROUP
from clique_proto.layout import Collective, DType

_INTEGERS = {DType[f"{kind}{bits}"] for kind in ("INT", "UINT") for bits in (8, 16, 32, 64)}
_FLOATS = {DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64}
_INT32 = np.dtype(np.int32)
# The first three share a signature's digest.
_MOST = {"num_experts": 2**24 - 1, "max_tokens": 2**24 - 1, "top_k": 2**16 - 1, "hidden": 2**24}


class Dispatched:
    """The tokens that have come to this rank's experts, from `ExpertExchange.dispatch`.

    `tokens` is `[local experts, size * max_tokens, hidden]`. Expert e has `counts[e]` rows, ordered
    by source rank and then by token, and the rows after them are undefined. `scales` is None, or
    for E4M3 tokens a float32 factor for every 128 values. CuPy has no such type, and gets uint8.
    """

    def __init__(self, exchange: "ExpertExchange", outputs: Outputs, given: Sequence[Any]) -> None:
        self.tokens: Any = given[0] if given else outputs.tokens.owner
        self.counts: Any = outputs.counts.owner
        self.scales: Any = given[1] if given[1:] else outputs.scales and outputs.scales.owner
        self._exchange = exchange
        self._routing = outputs.routing


class ExpertExchange:
    """Sends tokens to their experts, and adds up the weighted answers, within one node.

    Expert e is on rank `e // (num_experts // comm.size)`. All ranks give the same numbers. The
    buffers are allocated by the first dispatch, and freed when the exchange is dropped.
    """

    def __init__(
        self, comm: Communicator, num_experts: int, hidden: int, max_tokens: int, top_k: int
    ) -> None:
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a Communicator, got {comm!r}")
        if comm._spans_nodes:
            raise UnsupportedError(
                "an ExpertExchange serves one node, and this communicator spans several: "
                "split it by node"
            )
        num_experts, hidden = _count("num_experts", num_experts), _count("hidden", hidden)
        max_tokens, top_k = _count("max_tokens", max_tokens), _count("top_k", top_k)
        if num_experts % comm.size:
            raise ValueError(f"{num_experts} experts do not divide among {comm.size} ranks")
        if max(num_experts, comm.size * top_k) * max_tokens >= 2**31:
            raise ValueError(
                "max_tokens times num_experts, or times all ranks' top_k, is too large"
            )
        self._comm = comm
        self._layout = Layout(
            comm.rank, comm.size, num_experts // comm.size, hidden, max_tokens, top_k
        )
        self._digest = num_experts << 40 | max_tokens << 16 | top_k
        self._on_host, self._on_gpu = OnHost(self._layout), OnGpu(self._layout)

    @property
    def nbytes(self) -> int:
        """The size of this rank's exchange buffer."""
        return self._layout.nbytes

    @collective
    def dispatch(
        self,
        x: Any,
        topk_idx: Any,
        *,
        out: Any = None,
        fp8: bool = False,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """Send each row of bfloat16 `x` to the experts in its row of `topk_idx`, where -1 is none.

        Gives a `Dispatched`. With `fp8` the tokens travel and arrive as E4M3. Its `tokens` is a new
        array, or else `out`. With `fp8`, `out` may also be a pair for `tokens` and `scales`.
        """
        dispatcher = self._comm._open()
        dispatcher.check()
        call = self._describe_dispatch(x, topk_idx, out, bool(fp8))
        return dispatcher.submit(call, stream, bool(async_op))

    @collective
    def combine(
        self,
        y: Any,
        topk_weights: Any,
        dispatched: Dispatched,
        *,
        codec: str | codec_options.LogFMT10 | None = None,
        stream: object = None,
        async_op: bool = False,
    ) -> Any:
        """For each token that this rank dispatched, the sum of weight times its experts' outputs.

        `y` is bfloat16, laid out like `dispatched.tokens`. The sum is in float32 and in top-k
        order, and is rounded once to bfloat16.
        """
        dispatcher = self._comm._open()
        dispatcher.check()
        call = self._describe_combine(y, topk_weights, dispatched, codec)
        return dispatcher.submit(call, stream, bool(async_op))

    def _refuse(self, error: BaseException) -> None:
        self._comm._refuse(error)

    def _describe_dispatch(self, x: object, topk_idx: object, out: object, fp8: bool) -> Call:
        layout, source, ids = self._layout, _arrays.view(x), _arrays.view(topk_idx)
        count = source.shape[0] if source.shape else 0
        _expect("x", source, {DType.BFLOAT16}, "bfloat16", (count, layout.hidden), source)
        _expect("topk_idx", ids, _INTEGERS, "integers", (count, layout.top_k), source)
        if count > layout.max_tokens:
            raise ValueError(f"x has {count} tokens, but max_tokens is {layout.max_tokens}")
        if fp8 and layout.hidden % GROUP:
            raise ValueError(f"fp8 needs hidden to be a multiple of {GROUP}, got {layout.hidden}")

        given = out if isinstance(out, tuple) else () if out is None else (out,)
        if isinstance(out, tuple) and not (fp8 and len(out) == 2):
            raise TypeError("out must be an array, or with fp8=True a pair of tokens and scales")
        outputs = self._outputs(source, ids, [_arrays.view(array) for array in given], fp8)
        call = self._start(Collective.DISPATCH, source, count, Dispatched(self, outputs, given))
        call.source, call.root = source, fp8
        if source.device is None:
            self._on_host.check(ids, outputs)
            session = self._comm._open().session
            call.on_host = partial(self._on_host.dispatch, session, source, ids, outputs)
        else:
            run = partial(self._on_gpu.dispatch, source, ids, outputs)
            call.on_gpu, call.row = Procedure(compiler.EXPERTS, run), self._on_gpu.name
        return call

    def _outputs(self, x: View, ids: View, given: list[View], fp8: bool) -> Outputs:
        layout, taken = self._layout, [x, ids]
        rows = (layout.local_experts, layout.all_tokens)
        kind = e4m3_type(given[0] if given else x) if fp8 else x.dtype
        wanted = [((*rows, layout.hidden), kind)]
        wanted += [((*rows, layout.groups), np.dtype(np.float32))] * fp8
        names = ("out[0]", "out[1]") if len(given) == 2 else ("out",)
        for name, view, (shape, dtype) in zip(names, given, wanted, strict=False):
            if view.dtype != dtype:
                raise TypeError(f"{name} must be {dtype}, got {view.dtype}")
            _expect_place(name, view, shape, x)
            if checks.writable(view, name).strides is not None:
                raise ValueError(f"{name} must be contiguous")
            if any(map(view.overlaps, taken)):
                raise ValueError(f"{name} overlaps another argument")
            taken.append(view)
        blank_tokens = self._on_host.blank_tokens if x.device is None else blank
        return Outputs(
            given[0] if given else blank_tokens(x, *wanted[0]),
            given[1] if given[1:] else blank(x, *wanted[1]) if fp8 else None,
            blank(x, (layout.local_experts,), _INT32),
            Routing(blank(x, (layout.all_tokens, layout.top_k), _INT32), x.shape[0]),
        )

    def _describe_combine(
        self, y: object, topk_weights: object, dispatched: object, codec: object
    ) -> Call:
        if not isinstance(dispatched, Dispatched):
            raise TypeError(
                f"dispatched must be what dispatch gave, got {type(dispatched).__name__}"
            )
        if dispatched._exchange is not self:
            raise ValueError("dispatched comes from another exchange")
        layout, routing, code = (
            self._layout,
            dispatched._routing,
            codec_options.code(codec_options.parse(codec)),
        )
        answers, weights = _arrays.view(y), _arrays.view(topk_weights)
        shape = (layout.local_experts, layout.all_tokens, layout.hidden)
        _expect("y", answers, {DType.BFLOAT16}, "bfloat16", shape, routing.rows)
        shape_of_ids = (routing.tokens, layout.top_k)
        _expect("topk_weights", weights, _FLOATS, "floats", shape_of_ids, routing.rows)

        out = blank(answers, (routing.tokens, layout.hidden), answers.dtype)
        call = self._start(Collective.COMBINE, answers, routing.tokens, out.owner)
        call.target, call.codec = out, code
        arguments = (answers, weights, routing, out, code)
        if out.device is None:
            call.on_host = partial(self._on_host.combine, self._comm._open().session, *arguments)
        else:
            call.on_gpu = Procedure(compiler.EXPERTS, partial(self._on_gpu.combine, *arguments))
            call.row = routing.name
        return call

    def _start(self, kind: Collective, view: View, tokens: int, result: object) -> Call:
        hidden = self._layout.hidden
        call = Call(kind, view.device, DType.BFLOAT16, count=hidden, digest=self._digest)
        call.sends, call.result = (2 * tokens * hidden,), result
        return call


def _count(name: str, value: object) -> int:
    if not 1 <= (number := checks.integer(name, value)) <= _MOST[name]:
        raise ValueError(f"{name} must be from 1 to {_MOST[name]}, got {number}")
    return number


def _expect(
    name: str, view: View, types: set[DType], kind: str, shape: tuple[int, ...], beside: View
) -> None:
    if dtypes.code_of(view.dtype) not in types:
        raise TypeError(f"{name} must be {kind}, got {view.dtype}")
    _expect_place(name, view, shape, beside)


def _expect_place(name: str, view: View, shape: tuple[int, ...], beside: View) -> None:
    if view.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {view.shape}")
    if view.device != beside.device:
        raise ValueError(f"{name} and the tokens are on different devices")

"""Says in words which path a call takes."""

from clique_client import _arrays
from clique_client._engine.dispatcher import Dispatcher
from clique_proto.layout import Collective

_DATA_CALLS = {
    code.name.lower(): code
    for code in Collective
    if Collective.ALL_REDUCE <= code <= Collective.RECV
}


def explain(dispatcher: Dispatcher, x: object, name: str) -> str:
    if name not in _DATA_CALLS:
        raise ValueError(f"cannot explain {name!r}: the collectives are {', '.join(_DATA_CALLS)}")
    view, collective = _arrays.view(x), _DATA_CALLS[name]
    if view.device is None:
        symmetric = view.strides is None and dispatcher.heap.find(view) is not None
        path = f"the host: {dispatcher.host.plan.explain(collective, view.nbytes, symmetric)}"
        if view.strides is not None:
            path += "; packed first, because it is not contiguous"
    else:
        known = dispatcher.gpu and dispatcher.gpu.explain(collective, view)
        path = f"cuda:{view.device}: {known or 'undecided until a GPU call has placed the ranks'}"
    return f"{name} of {view.nbytes} B over {dispatcher.who.size} ranks on {path}"

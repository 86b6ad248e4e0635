"""send and recv between ranks of different nodes."""

import contextlib
import dataclasses

import torch

from clique_client._calls.call import Call
from clique_client._core.threads import Task, in_a_thread
from clique_client._multinode.agreement import Agreement
from clique_client._multinode.gloo import Link, Use
from clique_client._multinode.memory import HostMemory
from clique_client._multinode.signatures import describe, difference, sign
from clique_client._multinode.watch import Watch
from clique_proto.layout import Collective


class Messages:
    """The data's tag depends on its signature, so data that does not fit is never received, and
    the signature, which travels beside it, says why."""

    def __init__(self, link: Link, agreement: Agreement, watch: Watch) -> None:
        self.count = 0
        self.lost_a_send = False
        self._link = link
        self._agreement = agreement
        self._watch = watch
        self._pending: dict[Task[None], Call] = {}

    def start(self, call: Call, memory: HostMemory, stream: int) -> Task[None]:
        link, peer, view = self._link, call.root, call.source or call.target
        assert view
        self.count += 1
        taker = peer if call.source else link.rank
        expected = sign(dataclasses.replace(call, collective=Collective.SEND), call.tag, taker)
        own, signed = sign(call, call.tag), bytearray(expected)
        ready = memory.mark(call, stream)
        with self._watch.guarding(lambda: describe(own)):
            if call.source:
                ready()
                with memory.working():
                    data = memory.read(view).cpu()
            elif call.device is not None or (data := memory.in_place(view)) is None:
                data = torch.empty(view.nbytes, dtype=torch.uint8, device="cpu")
            begin = link.send if call.source else link.receive
            label = torch.frombuffer(signed, dtype=torch.uint8)
            transfers = [begin(peer, label, Use.MESSAGE_LABEL.tag(call.tag))]
            if view.nbytes:
                transfers.append(begin(peer, data, Use.MESSAGE_DATA.tag(expected)))

        def finish() -> None:
            try:
                with self._watch.guarding(lambda: describe(own)):
                    for transfer in transfers:
                        link.wait([transfer])
                        if signed != expected:
                            self._agreement.mismatch(
                                difference(link.rank, own, peer, bytes(signed))
                            )
                    if call.target:
                        ready()
                        with memory.working(), memory.writing(view) as target:
                            if target.data_ptr() != data.data_ptr():
                                target.copy_(data)
            except BaseException:
                self.lost_a_send |= call.collective is Collective.SEND
                raise

        # In a thread also when the call blocks, so that it outlasts a Ctrl-C.
        self._pending[done := in_a_thread(finish, "clique-message")] = call
        done.then(lambda: self._pending.pop(done))
        return done

    def idle(self) -> bool:
        return not self._pending

    def drain(self) -> None:
        """Raises nothing: a failure is the watch's to tell."""
        for done, call in self._pending.copy().items():
            with contextlib.suppress(Exception), self._watch.waiting_for_peer(call):
                done.result()

"""send and recv between ranks of different nodes."""

import contextlib
import dataclasses
import threading

import torch

from clique_client._calls.call import Call
from clique_client._core import process_state
from clique_client._core.threads import Task, in_a_thread
from clique_client._multinode.failure_detector import FailureDetector
from clique_client._multinode.gloo import Link, Use
from clique_client._multinode.memory import HostMemory
from clique_client._multinode.signatures import describe, difference, sign
from clique_proto.layout import Collective


class RemoteP2p:
    """The data's tag depends on its signature, so data that does not fit is never received, and
    the signature, which travels beside it, says why."""

    def __init__(self, link: Link, detector: FailureDetector) -> None:
        self.count = 0
        self.lost_a_send = False
        self._link = link
        self._detector = detector
        self._pending: dict[Task[None], Call] = {}

    def start(self, call: Call, memory: HostMemory, stream: int) -> Task[None]:
        link, peer, view = self._link, call.root, call.source or call.target
        assert view
        self.count += 1
        taker = peer if call.source else link.rank
        expected = sign(dataclasses.replace(call, collective=Collective.SEND), call.tag, taker)
        own, signed = sign(call, call.tag), bytearray(expected)
        ready = memory.mark(call, stream)
        with self._detector.guarding(lambda: describe(own)):
            if call.source:
                ready()
                with memory.working():
                    data = memory.read(view).cpu()
            elif call.device is not None or (data := memory.in_place(view)) is None:
                data = torch.empty(view.nbytes, dtype=torch.uint8, device="cpu")
            begin = link.send if call.source else link.receive
            label = torch.frombuffer(signed, dtype=torch.uint8)
            requests = [begin(peer, label, Use.MESSAGE_LABEL.tag(call.tag))]
            if view.nbytes:
                requests.append(begin(peer, data, Use.MESSAGE_DATA.tag(expected)))

        def finish() -> None:
            process_state.ending.add(threading.current_thread())
            try:
                with self._detector.guarding(lambda: describe(own)):
                    for request in requests:
                        link.wait([request])
                        if signed != expected:
                            text = difference(link.rank, own, peer, bytes(signed))
                            self._detector.mismatch(text)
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
        """Raises nothing: the failure detector has any error."""
        for done, call in self._pending.copy().items():
            with contextlib.suppress(Exception), self._detector.waiting_for_peer(call):
                done.result()

"""Drives the daemon's rules as its edges would, and control blocks as ranks would."""

import os

from clique_daemon._state.limits import Limits
from clique_daemon._state.registry import Registry
from clique_proto import layout
from clique_proto.layout import Header, RankBlock
from clique_proto.v1.clique_pb2 import JoinRequest, ShrinkRequest
from clique_proto.v1.lease_pb2 import Resume


class Node:
    def __init__(self, **limits):
        self.registry = Registry(Limits(**limits))
        self.leases, self.answers, self.events = [], [], []
        self.registry.listeners.append(self.events.append)

    def lease(self, uid=1):
        self.leases.append(self.registry.open_lease(uid, None))
        return self.leases[-1]

    def join(self, rank, size, *, uid=1, lease=None, name=b"job", timeout=5, again=False):
        request = JoinRequest(
            token=(lease or self.lease(uid)).token,
            name=name,
            rank=rank,
            size=size,
            timeout_seconds=timeout,
            process=rank + 10,
            again=again,
        )
        return self.registry.join(request, self.answers.append)

    def form(self, size, **options):
        leases = [self.join(rank, size, **options) for rank in range(size)]
        self.answers.clear()
        return leases

    def shrink(self, old, uid=1):
        request = ShrinkRequest(token=self.lease(uid).token, old_token=old.token)
        return self.registry.shrink(request, self.answers.append)

    def resume(self, lease, rank, size, fd):
        place = Resume(clique=7, name=b"job", rank=rank, processes=range(size))
        self.registry.resume(lease, place, fd)

    def take_back(self, earlier):
        """The lease that a rank of another `Node` gets here, as after a restart."""
        clique, lease = earlier.clique, self.lease(earlier.user.uid)
        place = Resume(
            clique=clique.id, name=clique.name, rank=earlier.rank, processes=clique.processes
        )
        self.registry.resume(lease, place, clique.control.fd)
        return lease

    def end(self, lease):
        self.leases.remove(lease)
        self.registry.end_lease(lease)

    def refusals(self):
        return [(a.not_formed.cause, list(a.not_formed.ranks)) for a in self.answers]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for lease in list(self.leases):
            self.end(lease)
        assert not self.registry.users


def read(lease, kind, offset=0):
    return kind.from_buffer_copy(os.pread(lease.clique.control.fd, layout.rank_offset(1), offset))


def _write(lease, kind, offset, fields):
    block = read(lease, kind, offset)
    for name, value in fields.items():
        setattr(block, name, value)
    os.pwrite(lease.clique.control.fd, bytes(block), offset)


def write_rank(lease, **fields):
    _write(lease, RankBlock, layout.rank_offset(lease.rank), fields)


def fail(lease, kind, culprits):
    """Fail the clique as the lease's rank would."""
    mask = sum(1 << rank for rank in culprits)
    write_rank(lease, host_report=layout.Report(kind=kind, reporter=lease.rank, ranks=mask))
    _write(lease, Header, 0, {"verdict": 2 * lease.rank + 2, "halt": 1})

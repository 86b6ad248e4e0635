"""Lets the ranks that do a collective's work reach the other ranks' arrays."""

from clique_client._arrays import View
from clique_client._gpu.counters import GpuCounters
from clique_client._gpu.exports import Export
from clique_client._gpu.handles import DECLARATION, SYMMETRIC, Declaration, Handles
from clique_client._gpu.plan import Placement
from clique_client._runtime.base import DeviceError
from clique_client._session import Session


class Exposure:
    def __init__(
        self, session: Session, handles: Handles, placement: Placement, counters: GpuCounters
    ) -> None:
        self._session = session
        self._handles = handles
        self._counters = counters
        self._own_group = next(set(group) for group in placement.groups if session.rank in group)
        self.across = len(placement.groups) > 1

    def trade(
        self,
        source: View | None,
        target: View | None,
        works: bool,
        held: list[object],
        heard: bytes | None = None,
    ) -> list[int]:
        """Declare this rank's arrays, and learn where everybody's are: each rank's source and
        then its target, with 0 for one that is absent or that its owner stages. A rank that does
        no work can only test the addresses. What must outlive the call is added to `held`.
        `heard` is what the first step has brought, if a recipe has already taken it."""
        member = self._session.member
        exports: list[Export] = []
        first = self._declare(source, exports, held)
        second = first if target is source else self._declare(target, exports, held)
        self._counters.symmetric_calls += SYMMETRIC in (first.row, second.row)
        joined = heard or member.exchange(DECLARATION.pack(*first) + DECLARATION.pack(*second))
        declared = list(map(Declaration._make, DECLARATION.iter_unpack(joined)))
        addresses = [declaration.address for declaration in declared]
        unreached = []
        for index, declaration in enumerate(declared if works else ()):
            if declaration.address and index // 2 not in self._own_group:
                repeated = index % 2 and declaration == declared[index - 1]
                addresses[index] = (
                    addresses[index - 1]
                    if repeated
                    else self._handles.reach(index // 2, declaration, held)
                )
                if not addresses[index]:
                    unreached.append(declaration)

        if any(declaration.is_new for declaration in declared):
            # If any rank cannot open any new handle, they are all staged, now and from now on.
            opened = all(member.exchange(bytes([not unreached])))
            for export in exports:
                export.announce(opened)
            if not opened:
                addresses = [0 if d.is_new else a for a, d in zip(addresses, declared, strict=True)]
        if not all(declaration.is_new for declaration in unreached):
            self._session.check()  # its owner has gone in the middle of the call
            raise DeviceError("a peer's memory can no longer be mapped")
        return addresses

    def _declare(self, view: View | None, exports: list[Export], held: list[object]) -> Declaration:
        if view is None:
            return Declaration()
        declaration, export = self._handles.declare(view, self.across, held)
        if export:
            exports.append(export)
        return declaration

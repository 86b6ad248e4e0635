"""How much of the daemon one user may take."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    cliques: int = 2048  # those still forming included
    connections: int = 8192  # to each socket; and leases, however many share a connection

    def too_many_leases(self) -> str:
        return f"a user may have at most {self.connections} leases (cliqued --max-connections)"


class Quota:
    """Counts what each user holds of one thing."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._held: Counter[int] = Counter()

    def take(self, uid: int) -> bool:
        if self._held[uid] >= self.most:
            return False
        self._held[uid] += 1
        return True

    def give_back(self, uid: int) -> None:
        self._held[uid] -= 1
        if not self._held[uid]:
            del self._held[uid]

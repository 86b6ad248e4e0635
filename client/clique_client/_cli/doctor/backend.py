"""Checks of the torch backend. It runs as a child process, and prints its findings as JSON."""

import dataclasses
import datetime
import importlib.util
import json
import os
from concurrent.futures import ThreadPoolExecutor

from clique_client._cli.doctor.finding import Finding

_OLDEST = "2.11"
_TIMEOUT = datetime.timedelta(seconds=60)


def finding() -> Finding:
    if importlib.util.find_spec("torch") is None:
        return Finding("torch", "absent", "torch is not installed")
    import torch
    import torch.distributed as dist

    name = f"torch {torch.__version__}"
    if torch.__version__ < f"{_OLDEST}.0a0" or not dist.is_available():
        remedy = f"install torch {_OLDEST} or later, with torch.distributed"
        return Finding("torch", "warning", f"the backend does not run on {name}", remedy)
    if "clique" not in dist.Backend.backend_list:
        remedy = "unset TORCH_DEVICE_BACKEND_AUTOLOAD, or else install clique-daemon again"
        return Finding("torch", "warning", f"{name} has not loaded the backend", remedy)
    try:
        problem = None if _sums_exactly() else "the sum was wrong"
    except (RuntimeError, ValueError, OSError) as error:
        problem = str(error)
    if problem:
        remedy = "mend what the other checks found, and any variable that is named here"
        return Finding("torch", "failed", f"{name}: {problem}", remedy)
    detail = f"{name} has the backend, and two ranks' sum was exact"
    if replaced := os.environ.get("CLIQUE_REPLACE"):
        detail += f"; it replaces {replaced}"
    return Finding("torch", "ok", detail)


def _sums_exactly() -> bool:
    """A process has one default group. So that is tried alone, and then two threads are ranks."""
    import torch
    import torch.distributed as dist

    from clique_client._torch.group import Group
    from clique_client._torch.member import Member, Settings

    store, ramp = dist.HashStore(), torch.arange(1000)
    dist.init_process_group("clique", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()

    def member(rank: int) -> bool:
        plain = dist.ProcessGroup(store, rank, 2)
        group = Group(Member(store, rank, 2, Settings(_TIMEOUT), plain).join(store))
        try:
            dist.all_reduce(x := ramp + rank, group=group)
            return bool(torch.equal(x, 2 * ramp + 1))
        finally:
            group.shutdown()

    with ThreadPoolExecutor(2) as pool:
        return all(list(pool.map(member, range(2))))


if __name__ == "__main__":
    print(json.dumps(dataclasses.asdict(finding())), flush=True)

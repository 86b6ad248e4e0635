"""The ways in for a torch program. Importing this module does not import torch."""

from typing import Any

from clique_client._calls import checks
from clique_client._communicator import Communicator


def from_process_group(group: Any = None, *, timeout: float = 600.0) -> Communicator:
    """A new communicator of the ranks of a torch.distributed group, by default of the world.

    The group's ranks all call it, and keep their ranks. They meet in its store, so it may have any
    backend, and nothing ties the communicator to it afterwards.
    """
    import torch.distributed as dist

    from clique_client._multinode.bootstrap import meet

    seconds = checks.seconds(timeout)
    if group is None and (group := dist.group.WORLD) is None:
        raise ValueError("there is no default process group: call init_process_group first")
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process is not in the group")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed ProcessGroup, got {group!r}")
    store = dist.PrefixStore("clique/communicator", group.get_group_store())
    return meet(store, group.rank(), group.size(), seconds)


def torch_ops(comm: Communicator) -> Any:
    """A `torch.nn.Module` with the communicator's `all_reduce` and `all_reduce_norm` as custom
    operators, which `torch.compile(fullgraph=True)` takes. Its calls keep their order."""
    from clique_client._torch.custom_ops import TorchOps

    if not isinstance(comm, Communicator):
        raise TypeError(f"comm must be a Communicator, got {comm!r}")
    return TorchOps(comm)

"""What `torch_ops` and `from_process_group` must do, on any device. The ranks have torch."""

import re
import weakref

import pytest
import torch
import torch.distributed as dist
from torch._inductor.utils import run_and_get_code

import clique_client as clique


def random(seed, *shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def operands(comm, device, tokens=3, round=0):
    """x, residual and weight."""
    x = random(100 * round + comm.rank, tokens, 64, device=device)
    return x, random(round + 50, tokens, 64, device=device), random(99, 64, device=device)


def assert_same(got, want):
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert ours.view(torch.uint8).equal(theirs.view(torch.uint8)), (index, ours, theirs)


def pass_opcheck(comm, device):
    ops = clique.torch_ops(comm).to(device)
    x, residual, weight = operands(comm, device)
    last = (ops.name, ops.order)
    for op, arguments in [
        (torch.ops.clique.all_reduce, (x, "max", *last)),
        (torch.ops.clique.all_reduce_norm, (x, residual, weight, 1e-5, 0.0, *last)),
        (torch.ops.clique.all_reduce_norm_fp8, (x, residual, weight, 1e-5, 1.0, *last)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def _layers(calls, x, residual, weight):
    """For a communicator or for its operators. Every step but the calls is exact, which negation
    is not: Triton's gives 0 for -0."""
    x, residual = x * 2, residual * 4
    calls.all_reduce(x[:, :8] * 4)  # nothing uses this one
    early = calls.all_reduce(x[:, :16] * 2, "max")  # and this one only at the end
    x = calls.all_reduce_norm(x, residual, weight, 1e-3, weight_offset=1.0)
    twins = [calls.all_reduce(x * 4) for _ in range(2)]
    values, scales = calls.all_reduce_norm(x * 2, residual, weight, fp8=True)
    return values, scales, residual, *twins, early * 2


# These two would each take the C++ compiler several seconds.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
@torch.compiler.config.patch(force_disable_caches=True)  # their keys leave out an operator's schema
@torch.no_grad()
def keep_every_call_in_order(comm, device):
    """Only rank 0 compiles, so a call that is dropped or moved is a mismatch."""
    ops = clique.torch_ops(comm).to(device)
    compiled = torch.compile(_layers, fullgraph=True, dynamic=True)
    for round, tokens in enumerate([3, 5, 40]):
        inputs = operands(comm, device, tokens, round)
        if comm.rank:
            got = _layers(ops, *inputs)
        elif round:
            with torch.compiler.set_stance("fail_on_recompile"):
                got = compiled(ops, *inputs)
        else:
            got, (code,) = run_and_get_code(compiled, ops, *inputs)
            assert len(re.findall(r"(?m)^[^#\n]*torch\.ops\.clique\.\w+\.default\(", code)) == 6
        assert_same(got, _layers(comm, *inputs))


@torch.inference_mode()
def use_their_own_communicator_and_write_their_inputs(comm, device):
    def step(ops, x, residual, weight):
        ops.all_reduce_norm(x, residual, weight)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    with comm.split(comm.rank) as alone:
        for team in (comm, alone):
            got, want = operands(comm, device), operands(comm, device)
            compiled(clique.torch_ops(team).to(device), *got)
            team.all_reduce_norm(*want)
            assert_same(got, want)


def refuse_what_is_wrong(comm, device):
    ops = clique.torch_ops(comm).to(device)
    x, residual, weight = operands(comm, device)
    with pytest.raises(RuntimeError, match="no gradients"):
        ops.all_reduce_norm(x, residual, torch.nn.Parameter(weight))
    with pytest.raises(ValueError, match="weight has shape"):
        ops.all_reduce_norm(x, residual, weight[1:])
    with pytest.raises(TypeError, match="must be a Communicator"):
        clique.torch_ops(None)
    dropped = clique.torch_ops(comm.split(0)).name
    with pytest.raises(clique.CliqueError, match="closed"):
        torch.ops.clique.all_reduce(x, "sum", dropped, ops.order)
    assert ops.all_reduce(torch.ones(1, device=device)).item() == comm.size


@torch.no_grad()
def replay_in_the_compilers_graphs(comm, device):
    from torch._dynamo.utils import counters

    ops = clique.torch_ops(comm).to(device)
    compiled = torch.compile(_layers, fullgraph=True, dynamic=False, mode="reduce-overhead")
    for round in range(5):
        inputs = operands(comm, device, round=round)
        assert_same(compiled(ops, *inputs), _layers(comm, *inputs))
    assert not counters["inductor"]["cudagraph_skips"]


def hold_no_tensor(comm, device):
    ops = clique.torch_ops(comm).to(device)
    for tokens in (3, 50_000):
        x, residual, weight = operands(comm, device, tokens)
        ops.all_reduce_norm(ops.all_reduce(x), residual, weight)
        storages = [weakref.ref(each.untyped_storage()) for each in (x, residual, weight)]
        del x, residual, weight
        assert not any(storage() is not None for storage in storages)


@torch.no_grad()
def replay_in_a_graph(comm, device):
    ops = clique.torch_ops(comm).to(device)
    inputs = operands(comm, device)
    _layers(ops, *inputs)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = _layers(ops, *inputs)
    for round in range(1, 4):
        for there, new in zip(inputs, operands(comm, device, round=round), strict=True):
            there.copy_(new)
        graph.replay()
        assert_same(got, _layers(comm, *inputs))


def in_the_world(names, device):
    from torch_ranks import every

    torch._dynamo.reset()
    with clique.from_process_group(timeout=150) as comm:
        every([globals()[name] for name in names], comm, device)


def groups_give_communicators(device):
    """In a default group of three ranks."""
    rank = dist.get_rank()
    pairs = [dist.new_group([0, 2], backend=backend) for backend in ("gloo", "clique")]
    with pytest.raises(TypeError, match="must be a torch"):
        clique.from_process_group("world")
    with pytest.raises(ValueError, match="timeout"):
        clique.from_process_group(timeout=0)
    made = [clique.from_process_group(group) for group in (None, dist.group.WORLD)]
    for pair in pairs:
        if rank == 1:
            with pytest.raises(ValueError, match="not in the group"):
                clique.from_process_group(pair)
        else:
            made.append(clique.from_process_group(pair))
            dist.destroy_process_group(pair)
    for comm, members in zip(made, [[0, 1, 2]] * 2 + [[0, 2]] * 2, strict=False):
        with comm:
            assert comm.all_gather(torch.tensor([rank], device=device)).tolist() == members
    return len(made)

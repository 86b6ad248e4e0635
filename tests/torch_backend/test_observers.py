"""The profiler, NVTX and dispatch modes see the backend's calls."""

import shutil
import subprocess

import pytest

import harness
from torch_ranks import in_group, needs_torch

pytestmark = needs_torch

# A tool as small as NVTX allows: it prints each range that is pushed, and each pop.
TOOL = r"""
#include <cstdio>
struct Callbacks { size_t size; int (*table_of)(int module, void**** table, unsigned* size); };
static int push(const char* name) { return printf("push %s\n", name), fflush(stdout); }
static int pop() { return puts("pop"), fflush(stdout); }
extern "C" int InitializeInjectionNvtx2(const Callbacks* (*exports)(unsigned)) {
  void*** table;
  unsigned size;
  exports(1)->table_of(1, &table, &size);
  *table[9] = (void*)push, *table[11] = (void*)pop;
  return 1;
}
"""


def test_comm_debug_mode_counts_each_call_once_and_results_stay_right():
    def body():
        import torch
        import torch.distributed as dist
        from torch.distributed import _functional_collectives as functional
        from torch.distributed.tensor.debug import CommDebugMode

        x, whole, rank = torch.ones(2), torch.zeros(4), dist.get_rank()
        with CommDebugMode() as mode:
            dist.all_reduce(x)
            dist.all_reduce(x, async_op=True).wait()
            dist.all_gather_into_tensor(whole, x + rank)
            dist.all_to_all_single(swapped := torch.zeros(4), whole)
            dist.broadcast(x, 0)
            dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
            dist.barrier()
            x = functional.all_reduce(x, "sum", dist.group.WORLD) + 0
        counts = {op.__name__: count for op, count in mode.get_comm_counts().items()}
        return counts, x.tolist(), swapped.tolist()

    names = ["_allgather_base_", "alltoall_base_", "broadcast_", "all_reduce"]
    for rank, (counts, x, swapped) in enumerate(in_group(2, body)):
        assert counts.items() >= ({"allreduce_": 2} | dict.fromkeys(names, 1)).items()
        assert (x, swapped) == ([8, 8], [4 + rank] * 4)


def test_fake_tensors_move_nothing():
    def body():
        import torch
        import torch.distributed as dist

        if dist.get_rank() == 0:
            with torch._subclasses.FakeTensorMode():
                dist.all_reduce(torch.ones(3), async_op=True).wait()
        dist.all_reduce(x := torch.ones(1))
        return x.item()

    assert in_group(2, body) == [2, 2]


def test_profiler_events_are_asynchronous_as_those_of_torchs_backends_are():
    def body():
        import torch
        import torch.distributed as dist

        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(3), async_op=True).wait()
            harness.caught(dist.all_gather, [], torch.ones(2))
            dist.barrier()
        events = [event for event in profile.events() if "clique:" in event.name]
        assert all(0 < event.cpu_time < 30e6 for event in events if event.is_async)
        return [(event.name, event.input_shapes, event.is_async) for event in events]

    events = [("all_reduce", [[3]], True), ("all_gather", [[2]], False), ("barrier", [], True)]
    assert in_group(2, body) == [[(f"clique:{name}", *rest) for name, *rest in events]] * 2


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_tool_that_collects_nvtx_ranges_gets_one_for_each_call(tmp_path):
    if not in_group(1, lambda: __import__("torch").version.cuda)[0]:
        pytest.skip("needs a build of torch with CUDA")
    tool = tmp_path / "tool.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tool], input=TOOL.encode())
    job = """
        import torch, torch.distributed as dist

        dist.init_process_group("clique", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1))
        dist.barrier()
    """
    done = harness.script(job, env={"NVTX_INJECTION64_PATH": str(tool)})
    assert done.stdout == "push clique:all_reduce\npop\npush clique:barrier\npop\n", done.stderr

"""Like `lifetimes`, for process groups of two ranks."""

import torch
import torch.distributed as dist

import lifetimes
from lifetimes import raising


def blocking(group, new):
    dist.all_reduce(new(), group=group)
    dist.all_gather([new() for _ in range(group.size())], new(), group=group)


def queued(group, new):
    dist.all_reduce(new(), group=group, async_op=True).wait()
    dist.all_reduce(new(), group=group, async_op=True).get_future().wait()


def messages(group, new):
    peer = 1 - group.rank()
    works = [dist.isend(new(), peer, group), dist.irecv(new(), peer, group)]
    works[0].wait()
    works[1].get_future().wait()


def mismatched(group, new):
    with raising(RuntimeError):
        dist.all_reduce(new(1 + group.rank()), group=group)


def failed_in_the_background(group, new):
    with raising(RuntimeError):
        dist.all_reduce(new(1 + group.rank()), group=group, async_op=True).wait()


def refused_in_the_background(group, new):
    with raising(TypeError):
        dist.all_reduce(new(), dist.ReduceOp.BAND, group=group, async_op=True).wait()


def failed_future(group, new):
    with raising(RuntimeError):
        dist.all_reduce(new(1 + group.rank()), group=group, async_op=True).get_future().wait()


def failed_recv(group, new):
    if group.rank():
        with raising(RuntimeError):
            dist.irecv(new(), 0, group).get_future().wait()


def in_a_new_group(use):
    def life(_, new):
        use(group := dist.new_group(), new)
        dist.destroy_process_group(group)

    life.__name__ = use.__name__
    return life


def check_nothing_stays():
    uses = [blocking, queued, messages, mismatched]
    uses += [failed_in_the_background, refused_in_the_background, failed_future, failed_recv]
    lifetimes.check_nothing_stays(dist, torch.ones, [in_a_new_group(use) for use in uses])

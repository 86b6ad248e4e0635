"""Calls back to back, with a GPU for each rank: Clique beside torch symmetric memory and NCCL."""

from rig import bursts, job, targets

from clique_client._cli.messages import CommandError

_TARGETS = {"graph": targets.ahead, "eager": targets.ahead}


def _driver() -> int:
    gpus = job.count_gpus()
    ranks = bursts.options(__doc__, ranks=max(gpus, 2)).ranks
    if ranks > gpus:
        raise CommandError(f"this needs {ranks} GPUs, and there are {gpus}")
    with job.own_daemon():
        return job.run_ranks(ranks)


def _rank() -> int:
    return bursts.rank(bursts.options(__doc__), "for each rank", _TARGETS, gpu_each=True)


if __name__ == "__main__":
    job.main(_driver, _rank)

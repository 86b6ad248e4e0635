"""Calls back to back on one GPU under MPS: Clique beside torch symmetric memory and NCCL."""

from rig import bursts, job, targets

_TARGETS = {"graph": targets.mps_graph, "eager": targets.mps_eager}


def _driver() -> int:
    options = bursts.options(__doc__)
    job.require_gpu()
    with job.own_daemon():
        return job.run_ranks(options.ranks, mps=True)


def _rank() -> int:
    return bursts.rank(bursts.options(__doc__), "under MPS", _TARGETS, gpu_each=False)


if __name__ == "__main__":
    job.main(_driver, _rank)

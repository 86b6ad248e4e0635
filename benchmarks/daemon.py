"""What a daemon costs when full, and how fast it answers when many joins wait.

The ranks are leases of this one process: the daemon cannot tell them from a job's.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing

import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from clique_client._bootstrap.channel import open_channel
from clique_client._bootstrap.daemon import Daemon
from clique_client._bootstrap.lease import Lease
from clique_client._cli.monitor import read_status
from clique_proto.layout import block_bytes
from clique_proto.v1.clique_pb2 import JoinRequest
from clique_proto.v1.clique_pb2_grpc import CliqueStub

WAITING_JOINS = 200
PROBES = 200


def report(what: str, value: float, unit: str, target: float | None = None) -> None:
    verdict = (
        "" if target is None else f"  (under {target:g}: {'met' if value < target else 'MISSED'})"
    )
    print(f"{what:<58}{value:8.2f} {unit}{verdict}", flush=True)


def idle_percent(process: psutil.Process, seconds: float) -> float:
    def on_cpu_ns() -> int:
        """Finer than the 10 ms ticks of `cpu_times`."""
        total = 0
        for thread in process.threads():
            with open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
                total += int(file.read().split()[0])
        return total

    time.sleep(1)
    start = on_cpu_ns()
    time.sleep(seconds)
    return (on_cpu_ns() - start) / seconds / 1e7


def start_join(stack: ExitStack, daemon: Daemon, stub: CliqueStub, name: str, rank: int, size: int):
    token = stack.enter_context(closing(Lease(daemon, 10, 60))).token
    request = JoinRequest(
        token=token, name=name.encode(), rank=rank, size=size, timeout_seconds=600
    )
    return stub.Join.future(request)


def probe_ms(daemon: Daemon) -> float:
    """On a new connection, as kubelet's are."""
    start = time.perf_counter()
    with open_channel(daemon) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
    assert reply.status == reply.SERVING
    return (time.perf_counter() - start) * 1e3


def measure(daemon: Daemon, process: psutil.Process, flags: argparse.Namespace) -> None:
    report("empty: resident memory", process.memory_info().rss / 1e6, "MB")
    report("empty: idle", idle_percent(process, flags.seconds), "% of a core", 1)
    with ExitStack() as stack:
        with open_channel(daemon) as channel:
            stub, ranks = CliqueStub(channel), range(flags.ranks)
            for number in range(flags.cliques):
                joins = [start_join(stack, daemon, stub, f"{number}", r, len(ranks)) for r in ranks]
                assert all(join.result().HasField("formed") for join in joins)
        full = f"{flags.cliques} cliques of {flags.ranks}"
        resident, blocks = process.memory_info().rss, flags.cliques * block_bytes(flags.ranks)
        report(f"{full}: resident memory", resident / 1e6, "MB")
        report(f"{full}: with their control blocks", (resident + blocks) / 1e6, "MB", 200)
        report(f"{full}: idle", idle_percent(process, flags.seconds), "% of a core", 1)
        start = time.perf_counter()
        assert len(read_status(daemon).cliques) == flags.cliques
        report(f"{full}: status of all", (time.perf_counter() - start) * 1e3, "ms")

        joins = []
        for number in range(WAITING_JOINS):
            stub = CliqueStub(stack.enter_context(open_channel(daemon)))
            joins.append(start_join(stack, daemon, stub, f"waiting-{number}", 0, 2))
        while len(read_status(daemon).cliques) < flags.cliques + WAITING_JOINS:
            time.sleep(0.1)
        times = sorted(probe_ms(daemon) for _ in range(PROBES))
        assert not any(join.done() for join in joins)
        waiting = f"and {WAITING_JOINS} joins waiting"
        report(f"{waiting}: probe, median of {PROBES}", statistics.median(times), "ms", 20)
        report(f"{waiting}: probe, slowest", times[-1], "ms", 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cliques", type=int, default=1000)
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=20, help="of each idle measurement")
    flags = parser.parse_args()
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with tempfile.TemporaryDirectory(prefix="clique-") as directory:
        command = [sys.executable, "-m", "clique_daemon", "--dir", directory]
        # Its log would have a line for each of these ranks, none of which leaves in order.
        with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                daemon = Daemon.find(directory)
                Lease(daemon, 60, 60).close()
                measure(daemon, process, flags)
            finally:
                process.kill()


if __name__ == "__main__":
    main()

"""Runs jobs through one daemon or several while killing, replacing, stopping and interrupting their
ranks, suspending them whole, and killing a daemon, at random.

Exits with 1 at the first hang, wrong result, wrong error or leak, and prints the job that had it.
"""

import argparse
import faulthandler
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
from rig.soak_rank import PATIENCE, Board, Job, Rank
from rig.soak_steps import SoakError

import clique_client as clique

GROWTH_BYTES = 16 << 20  # what the daemon's allocators may keep; more is a leak


class Ranks:
    """A job's processes. This process never uses gRPC itself, so it may fork, and they skip their
    imports."""

    def __init__(self, job: Job, directories: list[Path]) -> None:
        self.job, self.board, self._directories = job, Board.shared(), directories
        self.board.hold = True
        self._name = clique.unique_id("127.0.0.1" if any(job.layout) else None)
        self._lives = [0] * job.size
        self.processes: dict[int, BaseProcess] = {}
        for rank in range(job.size):
            self._start(rank)

    def suspend(self) -> None:
        for number, seconds in [(signal.SIGSTOP, 1.2 * self.job.timeout), (signal.SIGCONT, 0)]:
            for process in self.processes.values():
                os.kill(process.pid, number)
            time.sleep(seconds)

    def see_through(self) -> None:
        try:
            wait_for(self._all_ended, "it hangs")
        except SoakError:
            for process in self.processes.values():
                os.kill(process.pid, signal.SIGUSR1)  # shows its stacks
                time.sleep(0.1)
            raise

    def _all_ended(self) -> bool:
        """Wakes a stopped rank once it has been left out, and holds the others until it has ended.
        Replaces a killed rank that is to return."""
        job, stopped = self.job, self.job.victims("stop")
        for rank, process in list(self.processes.items()):
            if rank in stopped and self.board.left_out[rank]:
                os.kill(process.pid, signal.SIGCONT)
            if (status := process.exitcode) is not None:
                del self.processes[rank]
                if status != (-signal.SIGKILL if self._is_to_be_killed(rank) else 0):
                    raise SoakError(f"rank {rank} ended with status {status}")
                self._lives[rank] += 1
                if self._lives[rank] < len(job.lives(rank)):
                    self._start(rank)
        self.board.hold = bool(stopped & self.processes.keys())
        return not self.processes

    def _is_to_be_killed(self, rank: int) -> bool:
        fault = self.job.lives(rank)[self._lives[rank]]
        return fault is not None and fault.kind == "kill"

    def _start(self, rank: int) -> None:
        process = multiprocessing.get_context("fork").Process(target=self._be, args=(rank,))
        process.start()
        self.processes[rank] = process

    def _be(self, rank: int) -> None:
        os.environ["CLIQUE_DIR"] = str(self._directories[self.job.layout[rank]])
        faulthandler.register(signal.SIGUSR1)
        sys.unraisablehook = lambda _: None  # an interrupt that lands in a finalizer
        Rank(self.job, rank, self._lives[rank], self._name, self.board).live()
        if self._is_to_be_killed(rank):
            signal.pause()


class Daemon:
    def __init__(self, directory: Path) -> None:
        self.log = directory / "log"
        with self.log.open("wb") as log:
            command = [sys.executable, "-m", "clique_daemon", "--dir", directory]
            self.process = psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        wait_for(lambda: "serving" in self.log.read_text(), "the daemon did not start")

    def stop(self, how: signal.Signals) -> None:
        self.process.send_signal(how)
        status, log = self.process.wait(PATIENCE), self.log.read_text()
        if status != (0 if how == signal.SIGTERM else -how) or "Traceback" in log:
            raise SoakError(f"the daemon ended with status {status}:\n{log}")

    def check_for_leaks(self, idle_files: int) -> None:
        wait_for(lambda: self.process.num_fds() <= idle_files, "the daemon leaks descriptors")


def wait_for(condition, complaint: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SoakError(complaint)
        time.sleep(0.005)


def soak(directories: list[Path], jobs: list[Job]) -> None:
    def segments() -> set[Path]:
        return set(Path("/dev/shm").glob("clique*"))

    before, ranks, daemons = segments(), None, []
    try:
        daemons.extend(map(Daemon, directories))
        idle_files, memory = daemons[0].process.num_fds(), [daemons[0].process.memory_info().rss]
        for job in jobs:
            ranks = Ranks(job, directories)
            try:
                if job.daemon_signal or job.suspended:
                    time.sleep(job.delay)
                if job.daemon_signal:
                    daemons[node := job.layout[0]].stop(job.daemon_signal)
                    daemons[node] = Daemon(directories[node])
                if job.suspended:
                    ranks.suspend()
                ranks.see_through()
                for daemon in daemons:
                    daemon.check_for_leaks(idle_files)
            except SoakError as error:
                raise SoakError(f"{error}, in {job}") from None
            memory += [daemon.process.memory_info().rss for daemon in daemons]
        for daemon in daemons:
            daemon.stop(signal.SIGTERM)
        wait_for(lambda: segments() <= before, "shared memory was left in /dev/shm")
        first, most = memory[0] / 1e6, max(memory) / 1e6
        if max(memory) - memory[0] > GROWTH_BYTES:
            raise SoakError(f"a daemon grew from {first:.0f} MB to {most:.0f} MB")
        print(f"a daemon's resident memory: {first:.0f} MB at first, {most:.0f} MB at most")
    finally:
        for process in ranks.processes.values() if ranks else ():
            process.kill()
        for daemon in daemons:
            if daemon.process.poll() is None:
                daemon.process.kill()


def drive(jobs: list[Job], nodes: int) -> None:
    with tempfile.TemporaryDirectory(prefix="clique-soak-") as parent:
        try:
            soak([Path(tempfile.mkdtemp(dir=parent)) for _ in range(nodes)], jobs)
        except SoakError as error:
            sys.exit(f"FAILED: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first job; the rest count up")
    parser.add_argument(
        "--daemon-kills", type=float, default=0.1, help="the share of jobs that lose a daemon"
    )
    parser.add_argument(
        "--nodes", type=int, default=1, help="daemons, of which a job has 2 or more"
    )
    parser.add_argument("--side-by-side", type=int, default=1, help="jobs, with their own daemons")
    flags = parser.parse_args()
    start, seeds = time.monotonic(), range(flags.seed, flags.seed + flags.jobs)
    jobs = [Job.draw(seed, flags.daemon_kills, flags.nodes) for seed in seeds]
    if flags.nodes > 1:
        importlib.import_module("clique_client._multinode.bootstrap")  # once, for all ranks
    fork, step = multiprocessing.get_context("fork"), flags.side_by_side
    drivers = [fork.Process(target=drive, args=(jobs[n::step], flags.nodes)) for n in range(step)]
    for driver in drivers:
        driver.start()
    for driver in drivers:
        driver.join()
    if any(driver.exitcode for driver in drivers):
        sys.exit(1)
    stops = Counter(job.daemon_signal for job in jobs)
    kinds = Counter(fault.kind for job in jobs for fault in job.faults)
    places = Counter(fault.during for job in jobs for fault in job.faults)
    print(
        f"{len(jobs)} jobs in {time.monotonic() - start:.0f} s with no hang, wrong result or leak: "
        f"{kinds['kill']} ranks killed, {kinds['stop']} stopped and "
        f"{kinds['interrupt']} interrupted "
        f"({places['init']} in init, {places['split']} in split, {places['shrink']} in shrink, "
        f"{places['grow']} in grow), "
        f"{sum(len(job.returning) for job in jobs)} ranks rejoined, "
        f"{sum(len(job.second_deaths) for job in jobs)} newcomers killed, "
        f"{sum(job.suspended for job in jobs)} jobs suspended, "
        f"a daemon killed {stops[signal.SIGKILL]} times and stopped {stops[signal.SIGTERM]} times"
    )


if __name__ == "__main__":
    main()

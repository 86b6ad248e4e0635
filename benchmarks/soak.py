"""Runs jobs through one daemon's directory while killing, stopping and interrupting their ranks,
suspending them whole, and killing the daemon, at random.

Exits with 1 at the first hang, wrong result, wrong error or leak, and prints the job that had it.
"""

import argparse
import faulthandler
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
from rig.soak_rank import PATIENCE, SHORT_TIMEOUT, Board, Job, Rank
from rig.soak_steps import SoakError

GROWTH_BYTES = 16 << 20  # what the daemon's allocators may keep; more is a leak


def be_rank(job: Job, rank: int, board: Board) -> None:
    faulthandler.register(signal.SIGUSR1)
    sys.unraisablehook = lambda _: None  # an interrupt that lands in a finalizer
    Rank(job, rank, board).live()
    if rank in job.victims("kill"):
        signal.pause()


def fork_rank(job: Job, rank: int, board: Board) -> BaseProcess:
    """This process never uses gRPC itself, so it may fork, and ranks skip their imports."""
    process = multiprocessing.get_context("fork").Process(target=be_rank, args=(job, rank, board))
    process.start()
    return process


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


def suspend(ranks: dict[int, BaseProcess]) -> None:
    for number, seconds in [(signal.SIGSTOP, 1.2 * SHORT_TIMEOUT), (signal.SIGCONT, 0)]:
        for process in ranks.values():
            os.kill(process.pid, number)
        time.sleep(seconds)


def see_through(job: Job, ranks: dict[int, BaseProcess], board: Board) -> None:
    """Wakes a stopped rank once it has been left out, and holds the others until it has ended."""

    def all_ended() -> bool:
        for rank, process in list(ranks.items()):
            if rank in job.victims("stop") and board.left_out[rank]:
                os.kill(process.pid, signal.SIGCONT)
            if (status := process.exitcode) is not None:
                del ranks[rank]
                if status != (-signal.SIGKILL if rank in job.victims("kill") else 0):
                    raise SoakError(f"rank {rank} ended with status {status}")
        board.hold = bool(job.victims("stop") & ranks.keys())
        return not ranks

    try:
        wait_for(all_ended, "it hangs")
    except SoakError:
        for process in ranks.values():
            os.kill(process.pid, signal.SIGUSR1)  # shows its stacks
            time.sleep(0.1)
        raise


def soak(directory: Path, jobs: list[Job]) -> None:
    def segments() -> set[Path]:
        return set(Path("/dev/shm").glob("clique*"))

    before, ranks = segments(), {}
    daemon = Daemon(directory)
    try:
        idle_files, memory = daemon.process.num_fds(), [daemon.process.memory_info().rss]
        for job in jobs:
            board = Board.shared()
            board.hold = True
            ranks = {rank: fork_rank(job, rank, board) for rank in range(job.size)}
            try:
                if job.daemon_signal or job.suspended:
                    time.sleep(job.delay)
                if job.daemon_signal:
                    daemon.stop(job.daemon_signal)
                    daemon = Daemon(directory)
                if job.suspended:
                    suspend(ranks)
                see_through(job, ranks, board)
                daemon.check_for_leaks(idle_files)
            except SoakError as error:
                raise SoakError(f"{error}, in {job}") from None
            memory.append(daemon.process.memory_info().rss)
        daemon.stop(signal.SIGTERM)
        wait_for(lambda: segments() <= before, "shared memory was left in /dev/shm")
        first, most = memory[0] / 1e6, max(memory) / 1e6
        if max(memory) - memory[0] > GROWTH_BYTES:
            raise SoakError(f"the daemon grew from {first:.0f} MB to {most:.0f} MB")
        print(f"the daemon's resident memory: {first:.0f} MB at first, {most:.0f} MB at most")
    finally:
        for process in ranks.values():
            process.kill()
        if daemon.process.poll() is None:
            daemon.process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first job; the rest count up")
    parser.add_argument(
        "--daemon-kills", type=float, default=0.1, help="the share of jobs that lose the daemon"
    )
    flags = parser.parse_args()
    start = time.monotonic()
    jobs = [Job.draw(flags.seed + index, flags.daemon_kills) for index in range(flags.jobs)]
    with tempfile.TemporaryDirectory(prefix="clique-soak-") as directory:
        os.environ["CLIQUE_DIR"] = directory
        try:
            soak(Path(directory), jobs)
        except SoakError as error:
            sys.exit(f"FAILED: {error}")
    stops = Counter(job.daemon_signal for job in jobs)
    kinds = Counter(fault.kind for job in jobs for fault in job.faults)
    places = Counter(fault.during for job in jobs for fault in job.faults)
    print(
        f"{len(jobs)} jobs in {time.monotonic() - start:.0f} s with no hang, wrong result or leak: "
        f"{kinds['kill']} ranks killed, {kinds['stop']} stopped and "
        f"{kinds['interrupt']} interrupted "
        f"({places['init']} in init, {places['split']} in split, {places['shrink']} in shrink), "
        f"{sum(job.suspended for job in jobs)} jobs suspended, "
        f"the daemon killed {stops[signal.SIGKILL]} times and stopped {stops[signal.SIGTERM]} times"
    )


if __name__ == "__main__":
    main()

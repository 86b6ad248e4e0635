"""Runs a test's function on real ranks: processes, or threads of one process."""

import faulthandler
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import cloudpickle

import clique_client as clique

# Ranks are forked from a server that has done the slow imports and nothing else.
context = multiprocessing.get_context("forkserver")
PRELOAD = ["pytest", "harness", "reference"]
context.set_forkserver_preload(PRELOAD)
_SHOW_STACKS = signal.SIGUSR2


@dataclass
class Died:
    """In place of the result of a rank whose process ended."""

    exitcode: int


def _attempt(function, *arguments):
    try:
        return True, function(*arguments)
    except BaseException:
        return False, traceback.format_exc()


def _serve(pipe, ranks, env):
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.register(_SHOW_STACKS, file=2)
    while job := pipe.recv_bytes():
        function = cloudpickle.loads(job)
        if len(ranks) == 1:
            outcomes = [_attempt(function, ranks[0])]
        else:
            with ThreadPoolExecutor(len(ranks)) as pool:
                outcomes = list(pool.map(_attempt, [function] * len(ranks), ranks))
        pipe.send_bytes(cloudpickle.dumps(outcomes))


class Ranks:
    """Processes that run one function after another. `threads` ranks share each process."""

    def __init__(self, size, *, threads=1, env=None):
        self.size = size
        self.groups = [range(size)[first : first + threads] for first in range(0, size, threads)]
        self.processes, self._pipes = [], []
        self.sound = True
        for group in self.groups:
            ours, theirs = context.Pipe()
            extra = env(group[0]) if callable(env) else env or {}
            process = context.Process(target=_serve, args=(theirs, group, {**os.environ, **extra}))
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def start_raw(self, function):
        """Start `function(rank)` on every rank."""
        for pipe in self._pipes:
            pipe.send_bytes(cloudpickle.dumps(function))

    def start(self, function, *, timeout=30):
        """Start `function(comm)` on every rank of a new clique."""
        name, size = clique.unique_id(), self.size

        def member(rank):
            with clique.init(name, rank=rank, size=size, timeout=timeout) as comm:
                return function(comm)

        self.start_raw(member)

    def results(self, *, deaths=(), seconds=90):
        """What each rank returned. Only the ranks in `deaths` may die, and none may raise."""
        self.sound = False
        deadline = time.monotonic() + seconds
        outcomes = []
        for group, process, pipe in zip(self.groups, self.processes, self._pipes, strict=True):
            try:
                if pipe.poll(max(deadline - time.monotonic(), 0)):
                    outcomes += cloudpickle.loads(pipe.recv_bytes())
                else:
                    os.kill(process.pid, _SHOW_STACKS)
                    time.sleep(0.1)
                    outcomes += [(False, "it hangs")] * len(group)
            except (EOFError, ConnectionResetError):
                process.join()
                outcomes += [(rank in deaths, Died(process.exitcode)) for rank in group]
        failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
        assert not failures, "\n".join(failures)
        self.sound = not deaths
        return [value for _, value in outcomes]

    def run(self, function, *, timeout=30, **options):
        self.start(function, timeout=timeout)
        return self.results(**options)

    def close(self):
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            if process.is_alive():
                try:
                    os.kill(process.pid, signal.SIGCONT)
                    pipe.send_bytes(b"")
                except OSError:
                    pass  # it has just died
        # Ctrl-C first, which drains the GPU: a kill with work in flight can wedge an MPS server.
        for last_resort in (signal.SIGINT, signal.SIGKILL):
            deadline = time.monotonic() + 5
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
                if process.is_alive():
                    os.kill(process.pid, last_resort)
        for process, pipe in zip(self.processes, self._pipes, strict=True):
            process.join()
            pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def run(size, function, *, threads=1, env=None, **options):
    """`function(comm)` on fresh ranks. Returns their results in rank order."""
    with Ranks(size, threads=threads, env=env) as ranks:
        return ranks.run(function, **options)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


@contextmanager
def daemon(directory, *flags):
    """A real cliqued that is serving in `directory`."""
    command = [sys.executable, "-m", "clique_daemon", "--dir", str(directory), *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert "serving" in line, line + process.stderr.read()
            with ThreadPoolExecutor(1) as pool:
                process.log = pool.submit(process.stderr.read)
                try:
                    yield process
                finally:
                    process.send_signal(signal.SIGCONT)
                    process.terminate()
        finally:
            process.kill()


def caught(function, *arguments, **options):
    """The exception that the call must raise, without its traceback."""
    try:
        result = function(*arguments, **options)
    except BaseException as error:
        return error.with_traceback(None)
    raise AssertionError(f"it returned {result!r} and raised nothing")


def script(source, *arguments, prefix=(), env=None):
    """Runs Python source in a fresh interpreter, and returns the finished process."""
    return subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=60,
    )


def holdings(pid="self"):
    """A process's descriptors and its shared mappings of Clique's, by what they refer to."""
    found = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            found.append(re.sub(r":\[\d+\]", "", os.readlink(f"/proc/{pid}/fd/{fd}")))
    with open(f"/proc/{pid}/maps") as maps:
        found += re.findall(r"/dev/shm/clique\S*|/memfd:clique\S*", maps.read())
    return sorted(found)

"""Finds this node's daemon, and starts a private one where there is none."""

import fcntl
import os
import signal
import socket
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from clique_client._core.errors import DaemonError
from clique_proto.lease import EXIT_TRY_AGAIN, LEASE_SOCKET, SYSTEM_DIR, socket_path

_IDLE_EXIT_SECONDS = "60"
# A job may itself be a systemd service, for which its daemon must not speak.
_JOBS_OWN = ("NOTIFY_SOCKET", "WATCHDOG_USEC")
# Sent from outside, so another try may succeed. Any other signal is a crash.
_KILLS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Daemon:
    directory: str
    private: bool
    patience: float  # how many seconds it may take to come up
    remedy: str

    @classmethod
    def find(cls, directory: str | None = None) -> "Daemon":
        if directory := directory or os.environ.get("CLIQUE_DIR"):
            remedy = f"start one with `cliqued --dir {directory}`, or unset CLIQUE_DIR"
            return cls(os.path.abspath(directory), False, 2, remedy)
        if os.path.isdir(SYSTEM_DIR):
            return cls(SYSTEM_DIR, False, 30, "start the system's cliqued, or set CLIQUE_DIR")
        runtime = os.environ.get("XDG_RUNTIME_DIR", "")
        if not (os.path.isdir(runtime) and os.stat(runtime).st_uid == os.geteuid()):
            runtime = os.environ.get("TMPDIR") or "/tmp"
        directory = os.path.abspath(f"{runtime}/clique-{os.geteuid()}")
        return cls(directory, True, 30, f"see {directory}/daemon.log")

    def connect(self) -> socket.socket:
        """One try. Raises OSError if nobody answers, after starting a private daemon."""
        if self.private:
            self._make_private_directory()
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with socket_path(self.directory, LEASE_SOCKET) as path:
                sock.connect(path)
        except OSError:
            sock.close()
            if self.private:
                self._start()
            raise
        return sock

    def unreachable(self, cause: object) -> DaemonError:
        return DaemonError(f"no daemon answers in {self.directory} ({cause}): {self.remedy}")

    def _make_private_directory(self) -> None:
        try:
            os.makedirs(self.directory, 0o700, exist_ok=True)
            found = os.lstat(self.directory)
        except OSError as error:
            raise DaemonError(f"cannot make a directory for a private daemon: {error}") from error
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise DaemonError(
                f"{self.directory} must be a directory of this user's with mode 0700: "
                "remove it, or set CLIQUE_DIR"
            )

    def _start(self) -> None:
        """Of the ranks that miss the daemon together, the one that gets the lock starts it."""
        with open(f"{self.directory}/daemon.log", "ab") as log:
            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            earlier = log.seek(0, os.SEEK_END)
            path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
            inherited = {name: value for name, value in os.environ.items() if name not in _JOBS_OWN}
            try:
                started = subprocess.run(
                    [sys.executable, "-Pm", "clique_daemon", "--dir", self.directory, "--detach"],
                    env={"CLIQUE_IDLE_EXIT": _IDLE_EXIT_SECONDS, **inherited, "PYTHONPATH": path},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    timeout=self.patience,
                )
            except subprocess.TimeoutExpired as error:
                raise self.unreachable("it did not start in time") from error
            finally:
                fcntl.flock(log, fcntl.LOCK_UN)  # the daemon shares this open file
        said = Path(log.name).read_bytes()[earlier:].decode(errors="replace")
        if cause := _why_it_failed(started.returncode, said):
            raise DaemonError(f"a private daemon failed to start ({cause}): {self.remedy}")


def _why_it_failed(status: int, said: str) -> str | None:
    """None if the daemon has started, or if it is worth another try."""
    number = max(-status, status - 128, 0)  # of a signal, before or after it detached
    if status in (0, EXIT_TRY_AGAIN) or number in _KILLS:
        return None
    if number in signal.valid_signals():
        return f"it crashed: {signal.strsignal(number)}"
    return said.strip().rpartition("\n")[2] or f"exit status {status}"

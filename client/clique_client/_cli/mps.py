"""A private server of NVIDIA's Multi-Process Service, which runs processes' kernels together."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from clique_client._cli.messages import CommandError, say

_CONTROL = "nvidia-cuda-mps-control"
_START_WAIT = 10.0
_QUIT_WAIT = 20.0
# MPS binds sockets inside its directory, and a socket's path holds only 107 bytes.
_LONGEST_PARENT = 40
# End of file on stdin comes even if the owner is killed, so the server never outlives it.
_QUIT_AT_END_OF_FILE = 'read -r _; echo quit | "$1"; rm -rf -- "$2"'


@contextlib.contextmanager
def private_mps() -> Iterator[dict[str, str]]:
    """Start an MPS server, yield the variables that make a process its client, and quit it.

    Clients must have exited by the end of the block: the server waits for them.
    """
    control = shutil.which(_CONTROL)
    if control is None:
        raise CommandError(
            f"MPS needs {_CONTROL}, which is not on PATH; it comes with the NVIDIA driver "
            "(in the package nvidia-compute-utils or nvidia-cuda-mps)"
        )
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) > _LONGEST_PARENT:
        parent = "/tmp"
    directory = Path(tempfile.mkdtemp(prefix="clique-mps-", dir=parent))
    variables = {
        "CUDA_MPS_PIPE_DIRECTORY": str(directory / "pipe"),
        "CUDA_MPS_LOG_DIRECTORY": str(directory / "log"),
    }
    environment = {**os.environ, **variables}
    keeper = subprocess.Popen(
        ["/bin/sh", "-c", _QUIT_AT_END_OF_FILE, "clique-mps", control, str(directory)],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        for path in variables.values():
            os.mkdir(path)
        _start(control, directory / "log", environment)
        yield variables | _client_devices()
    finally:
        try:
            # A line, since a forked child of the owner may hold the pipe open.
            keeper.communicate(b"\n", timeout=_QUIT_WAIT)
        except subprocess.TimeoutExpired:
            say(f"the MPS server in {directory} still has clients, and will quit after them")


def _start(control: str, logs: Path, environment: Mapping[str, str]) -> None:
    """Start the control daemon, and return once it answers: a client that it misses skips MPS."""
    # A file, since the daemon would keep a pipe open.
    with (logs / "start.log").open("wb") as output:
        started = subprocess.run(
            [control, "-d"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            check=False,
        )
    deadline = time.monotonic() + _START_WAIT
    while started.returncode == 0 and time.monotonic() < deadline:
        if _answers(control, environment):
            return
        time.sleep(0.02)
    said = " ".join(log.read_text(errors="replace").strip() for log in sorted(logs.glob("*.log")))
    raise CommandError(f"{_CONTROL} did not start: {said.strip() or 'it gave no reason'}")


def _answers(control: str, environment: Mapping[str, str]) -> bool:
    try:
        asked = subprocess.run(
            [control],
            input=b"get_server_list\n",
            env=environment,
            capture_output=True,
            timeout=_START_WAIT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return False
    return asked.returncode == 0


def _client_devices() -> dict[str, str]:
    """Clients number the GPUs as their server sees them, so '2,3' has to become '0,1'."""
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    if not all(device.strip().isdigit() for device in devices):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(devices))))}

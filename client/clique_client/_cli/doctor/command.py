"""The command line, and the child processes in which the GPU and torch are tried."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterator

import typer

from clique_client._cli.doctor.finding import Finding
from clique_client._cli.options import Directory, Json

_CHILD_SECONDS = 180
_EXIT_SECONDS = 5
_STYLES = {"ok": "green", "absent": "bright_black", "warning": "yellow", "failed": "red"}


def doctor(directory: Directory = None, as_json: Json = False) -> None:
    """Check the daemon, the limits, the GPUs and torch, and say how to mend what fails."""
    from clique_client._cli.doctor import host

    if directory:
        os.environ["CLIQUE_DIR"] = directory  # the checks form real cliques
    findings = []
    for checks in (host.findings, gpu_findings, torch_findings):
        for finding in checks():
            findings.append(finding)
            if not as_json:
                _show(finding)
    if as_json:
        print(json.dumps([dataclasses.asdict(finding) for finding in findings]))
    raise typer.Exit(int(any(finding.outcome == "failed" for finding in findings)))


def gpu_findings(seconds: float = _CHILD_SECONDS) -> Iterator[Finding]:
    """A broken driver can hang or crash its caller, and a context lasts as long as its process."""
    remedy = "see whether nvidia-smi works, and look for Xid errors in dmesg"
    return _from_child("gpu", "GPU checks", remedy, seconds)


def torch_findings() -> Iterator[Finding]:
    return _from_child("backend", "torch", "see whether `import torch` works", _CHILD_SECONDS)


def _from_child(module: str, check: str, remedy: str, seconds: float) -> Iterator[Finding]:
    command = [sys.executable, "-Pm", f"clique_client._cli.doctor.{module}"]
    child = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    try:
        output, errors = child.communicate(timeout=seconds)
        said = errors.decode(errors="replace").strip().rpartition("\n")[2]
        trouble = f"ended with status {child.returncode}: {said}" if child.returncode else ""
    except subprocess.TimeoutExpired as expired:
        output, trouble = expired.output or b"", f"did not finish in {seconds:g} s"
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
            child.communicate(timeout=_EXIT_SECONDS)
    for line in output.splitlines():
        if line.startswith(b'{"check"'):  # libraries print there too
            yield Finding(**json.loads(line))
    if trouble:
        yield Finding(check, "failed", f"the next check {trouble}", remedy)


def _show(finding: Finding) -> None:
    outcome = typer.style(f"{finding.outcome:<8}", fg=_STYLES[finding.outcome])
    typer.echo(f"{outcome}{finding.check:<14}{finding.detail}")
    if finding.remedy:
        typer.echo(f"{'':<22}remedy: {finding.remedy}")

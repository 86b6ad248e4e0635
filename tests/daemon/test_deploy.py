"""The files in deploy/, against systemd's own tools and what the daemon really does."""

import os
import re
import select
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
import typer
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

import clique_client as clique
import harness
import node_tools as node
from clique_daemon._main import app
from harness import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"
UNIT = DEPLOY / "systemd" / "cliqued.service"


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def setting(name):
    """The values of the unit's lines for it."""
    return re.findall(rf"^{name}=(.*)$", UNIT.read_text(), re.MULTILINE)


def analyze(*arguments):
    done = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@needs("systemd-analyze", "systemd-sysusers", "systemctl")
@node.needs_root
def test_install_script_gives_an_enabled_unit_that_verifies(tmp_path):
    def install():
        command = [DEPLOY / "systemd" / "install.sh", tmp_path]
        return subprocess.run(command, capture_output=True, text=True)

    assert "install the package first" in install().stderr
    (tmp_path / "opt/clique/bin").mkdir(parents=True)
    (tmp_path / setting("ExecStart")[0].split()[0].lstrip("/")).touch(0o755)
    assert install().returncode == 0
    settings = tmp_path / setting("EnvironmentFile")[0].lstrip("-/")
    assert "CLIQUE_" in settings.read_text()
    settings.write_text("edited")
    assert install().returncode == 0 and settings.read_text() == "edited"
    assert f"{setting('User')[0]}:x:" in (tmp_path / "etc/passwd").read_text()
    assert (tmp_path / "etc/systemd/system/multi-user.target.wants/cliqued.service").is_symlink()
    assert analyze("verify", "--recursive-errors=no", f"--root={tmp_path}", UNIT.name) == ""


@needs("systemd-analyze")
def test_unit_is_hardened_but_sees_who_calls():
    report = analyze("security", "--offline=true", UNIT)
    assert float(re.search(r"exposure level for \S+: ([\d.]+)", report)[1]) < 2.5
    assert not setting("PrivateUsers") and setting("RuntimeDirectoryPreserve") == ["yes"]


def test_files_set_only_variables_that_exist_and_show_true_defaults():
    defaults = {option.envvar: option.default for option in typer.main.get_command(app).params}
    shown = re.findall(r"^#(\w+)=(.*)", (DEPLOY / "systemd/cliqued.env").read_text(), re.MULTILINE)
    assert shown and all(str(defaults[name]) in (value, "") for name, value in shown)
    used = re.findall(r"name: (CLIQUE_\w+)", (DEPLOY / "kubernetes/daemonset.yaml").read_text())
    assert used and set(used) <= set(defaults)


@contextmanager
def manager(address):
    """The notify socket of a service manager."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(address.replace("@", "\0"))
        sock.settimeout(60)
        yield sock


@pytest.mark.parametrize("abstract", [False, True], ids=["path", "abstract"])
def test_daemon_tells_its_manager_ready_watchdog_and_stopping(tmp_path, monkeypatch, abstract):
    address = f"@{clique.unique_id()}" if abstract else f"{tmp_path}/n"
    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path))
    with manager(address) as notices, open(tmp_path / "journal", "w") as journal:
        stream = os.fstat(journal.fileno())
        env = os.environ | {
            "NOTIFY_SOCKET": address,
            "WATCHDOG_USEC": "150000",
            "JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}",
        }
        command = [sys.executable, "-m", "clique_daemon"]
        with subprocess.Popen(command, env=env, stderr=journal) as daemon:
            try:
                assert notices.recv(100) == b"READY=1"
                node.connect(tmp_path).close()
                assert [notices.recv(100) for _ in range(3)] == [b"WATCHDOG=1\nSTATUS=serving"] * 3
                harness.caught(clique.init, "two\nlines", rank=0, size=2, timeout=0.01)
                while select.select([notices], [], [], 0)[0]:  # a full socket would lose the last
                    notices.recv(100)
                daemon.terminate()
                while b"WATCHDOG=1" in (notice := notices.recv(100)):
                    pass
                assert (notice, daemon.wait(60)) == (b"STOPPING=1", 0)
            finally:
                daemon.kill()
    first, second, third = (tmp_path / "journal").read_text().splitlines()
    assert (first, third) == (f"<6>serving in {tmp_path}", "<6>stopped")
    assert second.startswith(r"<4>not_formed: clique 'two\nlines'")


def allowed_calls():
    listing = analyze("syscall-filter").split("\n\n")
    blocks = (re.findall(r"^ *(@?\w[\w-]*)$", block, re.MULTILINE) for block in listing)
    groups = {names[0]: names[1:] for names in blocks if names}

    def expand(names):
        return {call for n in names for call in (expand(groups[n]) if n in groups else [n])}

    allowed = set()
    for line in setting("SystemCallFilter"):
        calls = expand(line.lstrip("~").split())
        allowed = allowed - calls if line.startswith("~") else allowed | calls
    return allowed


def use_every_part(ports):
    with ExitStack() as stack:
        feed = stack.enter_context(node.following())
        comm = stack.enter_context(clique.init("job", rank=0, size=1))
        comm.free(comm.empty(100, "int8"))
        comm.abort("on purpose")
        comm.shrink().close()
        with node.new_lease() as lease:
            node.join(lease, b"lost")
        node.until(feed, "closed", "lost")
        health = HealthStub(stack.enter_context(node.probe_channel(ports[0])))
        assert health.Check(HealthCheckRequest(), timeout=30).status
        assert "clique_serving 1" in node.scrape(ports[1])


@needs("systemd-analyze", "strace")
def test_sandbox_forbids_nothing_that_the_daemon_does(tmp_path, monkeypatch):
    directory, trace = tmp_path / "run", tmp_path / "trace"
    monkeypatch.setenv("CLIQUE_DIR", str(directory))
    command = ["strace", "-fqq", "-o", trace, sys.executable, "-Bm", "clique_daemon", *node.PORTS]
    with manager(f"{tmp_path}/n") as notices, ExitStack() as stack:
        with harness.daemon(directory):
            stack.enter_context(clique.init("resumed", rank=0, size=1))
        env = os.environ | {"NOTIFY_SOCKET": f"{tmp_path}/n", "WATCHDOG_USEC": "300000"}
        with subprocess.Popen(command, env=env) as tracer:
            try:
                assert notices.recv(100) == b"READY=1"
                (daemon,) = psutil.Process(tracer.pid).children()
                eventually(lambda: "resumed" in node.cliques(), 60)
                use_every_part(node.tcp_ports(daemon.pid))
            finally:
                for child in psutil.Process(tracer.pid).children():
                    child.terminate()
    assert tracer.returncode == 0

    text = trace.read_text()
    calls = re.findall(r"^\d+ +(\w+)\((.*)", text, re.MULTILINE)
    names = {name for name, _ in calls}
    assert {"fallocate", "pwrite64", "recvmsg", "bind"} <= names
    assert not names - allowed_calls()
    families = set(re.findall(r" socket(?:pair)?\((AF_\w+)", text))
    assert "AF_UNIX" in families and families <= set(setting("RestrictAddressFamilies")[0].split())
    # MemoryDenyWriteExecute=, RestrictNamespaces=, RestrictRealtime= and LockPersonality=.
    # Python 3.14's ctypes asks for such memory as it is imported, and does without.
    plain = subprocess.run(["strace", sys.executable, "-c", "import ctypes"], capture_output=True)
    executable = re.compile(r"PROT_WRITE\|PROT_EXEC|mprotect\(.*PROT_EXEC")
    assert len(executable.findall(text)) == len(executable.findall(plain.stderr.decode()))
    assert not re.search(r"CLONE_NEW|SCHED_(FIFO|RR)| personality\(", text)
    # ProtectSystem= and PrivateDevices=.
    changes = re.compile(r"(mkdir|unlink|rename|chmod|fchmodat|link|symlink|mknod|truncate).*")
    touched = set()
    for name, rest in calls:
        if path := re.search(r'"(/[^"]*)"', rest):
            written = name.startswith("open") and re.search("O_WRONLY|O_RDWR|O_CREAT", rest)
            if written or changes.fullmatch(name) or name == "bind" or path[1].startswith("/dev/"):
                touched.add(path[1])
    allowed = (str(directory), "/dev/shm", "/dev/null", "/dev/urandom", "/proc/self/fd/")
    assert touched and not {path for path in touched if not path.startswith(allowed)}

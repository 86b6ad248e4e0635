"""`clique run`, with real processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import psutil
import pytest

from harness import eventually
from node_tools import command

CLIQUE = [sys.executable, "-m", "clique_client"]
PATIENCE = 30

# `report` writes a line in one piece, so that the ranks' lines do not mix.
PRELUDE = """
import json, os, signal, subprocess, sys, time
rank = int(os.environ["RANK"])
def report(value):
    os.write(1, json.dumps(value).encode() + b"\\n")
"""

VARIABLES = """
prefixes = ("RANK", "LOCAL_", "WORLD_", "GROUP_", "MASTER_", "TORCHELASTIC_", "OMP_")
report({key: value for key, value in os.environ.items() if key.startswith(prefixes)})
"""

# Children of every kind that stays in the rank's session: plain, in a new group, and orphaned.
FAMILY = """
quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
plain = subprocess.Popen(["sleep", "60"], **quiet)
grouped = subprocess.Popen(["sleep", "60"], process_group=0, **quiet)
orphan = int(subprocess.check_output("sleep 60 >/dev/null 2>&1 & echo $!", shell=True))
report([os.getpid(), plain.pid, grouped.pid, orphan])
"""


def python(script):
    return ["--", sys.executable, "-c", PRELUDE + textwrap.dedent(script)]


@pytest.fixture
def run(capfd, monkeypatch):
    """Runs a job to its end, with this process as the launcher: a new one would spend most of
    its time on imports."""

    def run(*arguments, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            code = command("run", *arguments)
        return subprocess.CompletedProcess(arguments, code, *capfd.readouterr())

    return run


def reports(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


@contextlib.contextmanager
def running(*arguments):
    with subprocess.Popen(
        [*CLIQUE, "run", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def next_reports(launcher, count):
    return [json.loads(launcher.stdout.readline()) for _ in range(count)]


def status(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_DEAD


def alive(pid):
    return status(pid) not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def test_ranks_get_torchruns_variables(run, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    result = run("-n", "3", *python(VARIABLES))
    assert (result.returncode, result.stderr) == (0, "")
    seen = sorted(reports(result), key=lambda variables: variables["RANK"])
    assert len(seen) == 3
    for rank, variables in enumerate(seen):
        expected = {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "WORLD_SIZE": "3",
            "LOCAL_WORLD_SIZE": "3",
            "GROUP_RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": seen[0]["MASTER_PORT"],
            "TORCHELASTIC_RUN_ID": seen[0]["TORCHELASTIC_RUN_ID"],
            "TORCHELASTIC_RESTART_COUNT": "0",
            "OMP_NUM_THREADS": "1",
        }
        assert {key: variables[key] for key in expected} == expected

    other = reports(run("-n", "2", *python(VARIABLES), OMP_NUM_THREADS="5"))[0]
    assert other["TORCHELASTIC_RUN_ID"] != seen[0]["TORCHELASTIC_RUN_ID"]
    assert other["OMP_NUM_THREADS"] == "5"


def test_the_master_port_is_free_and_linux_gives_it_to_no_other_socket_meanwhile(run):
    script = """
        import socket
        assert int(os.environ["MASTER_PORT"]) < 32768
        socket.socket().bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    """
    assert run("-n", "1", *python(script)).returncode == 0


@pytest.mark.parametrize("separator", [["--"], []])
def test_the_command_keeps_its_own_flags(run, separator):
    result = run("-n", "1", *separator, "printf", "%s,", "-n", "7", "--mps", "a b")
    assert result.stdout == "-n,7,--mps,a b,"


def test_the_first_failure_gives_the_status_and_survivors_report():
    script = """
        if rank == 1:
            sys.exit(7)
        signal.signal(signal.SIGUSR1, lambda *_: (report("late"), os._exit(3)))
        report("ready")
        time.sleep(60)
    """
    with running("-n", "2", *python(script)) as launcher:
        assert next_reports(launcher, 1) == ["ready"]
        first = launcher.stderr.readline()
        assert "rank 1 " in first
        assert "exited with code 7" in first
        launcher.send_signal(signal.SIGUSR1)
        assert next_reports(launcher, 1) == ["late"]
        assert launcher.wait(PATIENCE) == 7


def test_a_killed_rank_gives_128_plus_the_signal_and_stragglers_are_ended(run):
    script = """
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(600)
    """
    result = run("-n", "3", *python(script), CLIQUE_GRACE="0.1")
    assert result.returncode == 128 + signal.SIGKILL
    assert "rank 0 " in result.stderr
    assert "killed by SIGKILL" in result.stderr
    assert "ending ranks 1, 2" in result.stderr


def test_with_endless_grace_survivors_run_to_their_end(run):
    script = """
        if rank == 0:
            sys.exit(5)
        time.sleep(0.3)
        report("finished")
    """
    result = run("-n", "2", "--grace", "inf", *python(script), CLIQUE_GRACE="0")
    assert (result.returncode, reports(result)) == (5, ["finished"])


def test_survivors_name_the_dead_rank(run):
    script = """
        import clique_client as clique
        with clique.init() as comm:
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            try:
                comm.barrier()
            except clique.PeerLostError as error:
                report(list(error.ranks))
                raise
    """
    result = run("-n", "2", *python(script))
    assert (result.returncode, reports(result)) == (128 + signal.SIGKILL, [[1]])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_every_rank(number):
    script = f"""
        signal.signal({number:d}, lambda number, _: (report(number), os._exit(0)))
        report("ready")
        time.sleep(60)
    """
    with running("-n", "2", *python(script)) as launcher:
        next_reports(launcher, 2)
        launcher.send_signal(number)
        assert next_reports(launcher, 2) == [number, number]
        assert launcher.wait(PATIENCE) == 0


def test_a_second_ctrl_c_ends_a_rank_that_ignores_signals():
    script = """
        signal.signal(signal.SIGINT, lambda *_: report("ignored"))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        report(os.getpid())
        time.sleep(600)
    """
    with running("-n", "1", "--grace", "inf", *python(script)) as launcher:
        (pid,) = next_reports(launcher, 1)
        launcher.send_signal(signal.SIGINT)
        next_reports(launcher, 1)
        launcher.send_signal(signal.SIGINT)
        assert launcher.wait(PATIENCE) == 128 + signal.SIGINT
    assert not alive(pid)


def test_ctrl_z_suspends_the_ranks_too():
    with running("-n", "1", *python("report(os.getpid()); time.sleep(60)")) as launcher:
        (pid,) = next_reports(launcher, 1)
        launcher.send_signal(signal.SIGTSTP)
        assert eventually(lambda: status(pid) == status(launcher.pid) == psutil.STATUS_STOPPED)
        launcher.send_signal(signal.SIGCONT)
        assert eventually(lambda: status(pid) == psutil.STATUS_SLEEPING)


def test_no_process_outlives_a_job_that_succeeds(run):
    result = run("-n", "2", *python(FAMILY))
    assert result.returncode == 0
    pids = [pid for family in reports(result) for pid in family]
    assert len(pids) == 8
    assert not any(map(alive, pids))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_no_process_outlives_a_killed_launcher(kill):
    with running("-n", "2", *python(FAMILY + "time.sleep(60)")) as launcher:
        pids = [pid for family in next_reports(launcher, 2) for pid in family]
        pids += [child.pid for child in psutil.Process(launcher.pid).children()]
        assert all(map(alive, pids))
        kill(launcher.pid, signal.SIGKILL)
        assert eventually(lambda: not any(map(alive, pids)))


def test_a_detached_process_is_spared(run):
    script = """
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        report(subprocess.Popen(["sleep", "60"], start_new_session=True, **quiet).pid)
    """
    (pid,) = reports(run("-n", "1", *python(script)))
    assert alive(pid)
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-n", "0", "--", "true"], "ranks"),
        (["-n", "65", "--", "true"], "64"),
        (["-n", "two", "--", "true"], "ranks"),
        (["-n", "2"], "no command"),
        (["-n", "2", "--grace", "nan", "--", "true"], "--grace"),
    ],
)
def test_bad_flags_name_their_cause(run, arguments, cause):
    result = run(*arguments)
    assert result.returncode == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("program", "code", "cause"),
    [("no-such-program", 127, "not found"), (os.devnull, 126, "Permission denied")],
)
def test_a_command_that_cannot_run_fails_as_in_a_shell(run, program, code, cause):
    result = run("-n", "2", "--", program)
    assert (result.returncode, result.stderr) == (
        code,
        f"clique: cannot run {program!r}: {cause}\n",
    )


def test_mps_without_its_program_says_so(run, tmp_path):
    result = run("-n", "1", "--mps", *python("report(1)"), PATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (1, "")
    assert "nvidia-cuda-mps-control" in result.stderr


def test_the_launcher_imports_no_gpu_library():
    script = "import sys, clique_client._cli.app; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"cupy", "cuda", "torch"} & set(loaded)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvidia-cuda-mps-control"), reason="MPS is not installed")
def test_mps_serves_the_ranks_and_is_gone_afterwards(run):
    script = """
        import cupy
        cupy.empty(1)
        servers = subprocess.check_output("nvidia-cuda-mps-control", input=b"get_server_list\\n")
        report([os.environ["CUDA_MPS_PIPE_DIRECTORY"], int(servers)])
    """
    result = run("-n", "2", "--mps", *python(script))
    assert result.returncode == 0, result.stderr
    first, second = reports(result)
    assert first == second
    directory, server = first
    assert not Path(directory).parent.exists()
    assert eventually(lambda: not alive(server))


def test_python_file_runs_with_this_interpreter(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a job.py").write_text(PRELUDE + "report([sys.executable, *sys.argv[1:]])")
    done = run("-n", "2", "a job.py", "-n", "5")
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        [sys.executable, "-n", "5"]
    ] * 2
    missing = run("-n", "2", "absent.py")
    assert missing.returncode == 127 and "'absent.py': not found" in missing.stderr


def test_version(capsys):
    assert command("--version") == 0
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"clique {project['version']}\n"


def test_respawn_starts_each_rank_again_up_to_n_times(run):
    script = """
    report([rank, count := int(os.environ["CLIQUE_RESPAWN_COUNT"])])
    if rank and count < 2:
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(7 * (rank == 2))
    """
    result = run("-n", "3", "--respawn", "2", "--grace", "inf", *python(script))
    assert sorted(reports(result)) == [[0, 0], *([r, c] for r in (1, 2) for c in range(3))]
    assert result.returncode == 7
    assert result.stderr.count("killed by SIGKILL; starting it again (2 of 2)") == 2
    assert run("-n", "2", "--respawn", "2", *python(script)).returncode == 0
    assert run("-n", "2", "--respawn", "-1", *python(script)).returncode == 2


def test_respawn_first_ends_what_the_dead_rank_left_running(run, tmp_path):
    script = f"""
    import pathlib, psutil
    note = pathlib.Path({str(tmp_path / "orphan")!r})
    if not note.exists():
        note.write_text(str(subprocess.Popen(["sleep", "60"]).pid))
        sys.exit(1)
    orphans = [p for p in psutil.process_iter(["status"]) if p.pid == int(note.read_text())]
    report([p.pid for p in orphans if p.info["status"] != psutil.STATUS_ZOMBIE])
    """
    result = run("-n", "1", "--respawn", "1", *python(script))
    assert (result.returncode, reports(result)) == (0, [[]])


def test_rank_that_a_signal_to_stop_has_ended_is_not_respawned():
    script = python("report(rank); time.sleep(60)")
    with running("-n", "1", "--respawn", "5", "--grace", "inf", *script) as launcher:
        next_reports(launcher, 1)
        launcher.terminate()
        assert launcher.wait(PATIENCE) == 128 + signal.SIGTERM
        assert "again" not in launcher.stderr.read()


@pytest.mark.parametrize("dies", ["before init", "after init", "with all the others"])
def test_plain_init_of_a_respawned_rank_finds_its_job(run, dies):
    script = f"""
    first_life = os.environ["CLIQUE_RESPAWN_COUNT"] == "0"
    def die_if(when):
        if first_life and when == {dies!r} and (rank == 0 or "all" in when):
            os.kill(os.getpid(), signal.SIGKILL)
    die_if("before init")
    import clique_client as clique
    comm = clique.init(timeout=30)
    die_if("after init"), die_if("with all the others")
    try:
        comm.barrier()
    except clique.PeerLostError:
        comm = comm.shrink()
        while comm.size < 2:
            comm = comm.grow()
        comm.barrier()
    with comm, clique.init(timeout=30) as second:
        report([comm.rank, comm.joined, second.joined])
    """
    result = run("-n", "2", "--respawn", "1", *python(script))
    joined = [0] if dies == "after init" else []
    assert (result.returncode, sorted(reports(result))) == (0, [[r, joined, []] for r in (0, 1)])

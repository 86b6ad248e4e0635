"""What operators see of a real daemon: status, events, health, metrics and doctor."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import grpc
import numpy as np
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from prometheus_client.parser import text_string_to_metric_families

import clique_client as clique
import node_tools as node
from clique_client._cli.doctor import host
from clique_client._cli.doctor.command import gpu_findings
from clique_client._cli.doctor.gpu import judge_driver
from clique_client._cli.gpus import Driver
from clique_proto import lease as wire
from clique_proto.v1.clique_pb2_grpc import CliqueStub
from clique_proto.v1.status_pb2 import StatusRequest
from harness import Ranks, caught, die, eventually

CLIQUE = [sys.executable, "-m", "clique_client"]
SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING


@pytest.fixture(scope="module")
def daemon():
    with node.own_daemon("--stall-seconds", "0.2", *node.PORTS) as process:
        process.health_port, process.metrics_port = node.tcp_ports(process.pid)
        yield process


@contextmanager
def started(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*CLIQUE, *arguments], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def metrics(daemon):
    families = text_string_to_metric_families(node.scrape(daemon.metrics_port))
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_stuck_rank_is_seen_in_status_events_and_metrics(daemon, tmp_path, capsys):
    def member(rank):
        with clique.init("stuck", rank=rank, size=3, timeout=60) as comm:
            comm.free(comm.empty(1 << 22, "int8"))
            comm.empty(1 << 20, "int8")
            comm.barrier()
            if rank == 1:
                eventually((tmp_path / "go").exists, 60)
            comm.all_reduce(np.ones(5, np.float32))
            eventually((tmp_path / "leave").exists, 60)

    def waiting():
        ranks = node.cliques().get("stuck", {"ranks": []})["ranks"]
        return sum("all_reduce" in rank["call"] and rank["waiting_seconds"] > 0.2 for rank in ranks)

    with Ranks(3) as ranks, node.following() as feed:
        ranks.start_raw(member)
        eventually(lambda: waiting() == 2, 60)
        assert node.command("status", "--json") == 0
        (status,) = json.loads(capsys.readouterr().out)["cliques"]
        assert (status["state"], status["culprits"]) == ("stalled", [1])
        assert [rank["pid"] for rank in status["ranks"]] == [p.pid for p in ranks.processes]
        assert [rank["waiting_for"] for rank in status["ranks"]] == [[1], [], [1]]
        assert all(rank["shared_bytes"] for rank in status["ranks"])
        assert [rank["symmetric_bytes"] for rank in status["ranks"]] == [1 << 20] * 3

        assert node.command("status") == 0
        table = capsys.readouterr().out
        assert re.search(r"'stuck' .* STALLED: waiting [\d.]+ s for rank 1\n", table)
        assert re.search(r"\n +0 .* cpu +#\d all_reduce\(5 x float32, sum\) +rank 1, ", table)
        assert re.search(rf"\n +1 <- +{ranks.processes[1].pid} .* barrier", table)

        eventually(lambda: metrics(daemon)["clique_cliques", "stalled"] == 1)
        assert "stuck" not in node.scrape(daemon.metrics_port)
        (tmp_path / "go").touch()
        eventually(lambda: node.cliques()["stuck"]["state"] == "running")
        (tmp_path / "leave").touch()
        ranks.results()
        told = [(event["kind"], event["ranks"]) for event in node.until(feed, "closed", "stuck")]
    assert told[0] == ("formed", [])
    assert told[-3:] == [("stalled", [1]), ("moving", []), ("closed", [])]
    assert metrics(daemon)["clique_events_total", "stalled"] >= 1


def test_events_command_reports_a_mismatch_and_a_lost_rank(daemon):
    def member(rank):
        with clique.init("odd\n", rank=rank, size=2, timeout=60) as comm:
            caught(comm.all_reduce, np.ones(2 + rank))
        with clique.init("doomed", rank=rank, size=2, timeout=60) as comm:
            caught(comm.barrier) if rank == 0 else die()

    with started("events") as events, Ranks(2) as ranks:
        assert "following" in events.stderr.readline()
        ranks.start_raw(member)
        ranks.results(deaths=[1])
        text = ""
        while not re.search("closed .*'doomed'", text):
            text += events.stdout.readline() or pytest.fail(text)
    assert re.search(r"mismatch .*'odd\\n': (?=.*\(2 x float64)(?=.*\(3 x float64)", text)
    assert re.search(r"rank_lost .*'doomed': rank 1 \(pid \d+\) died", text)


def time_out(stub, lease, name):
    join = stub.Join.future(node.join_request(lease, name, 2))
    while not join.done():
        lease.expire()
        time.sleep(2e-4)


def test_slow_subscriber_slows_nobody_and_learns_what_it_missed(daemon):
    count = 1400  # of 5 kB: more than the daemon and the kernel keep for one subscriber
    with ExitStack() as stack:
        slow = stack.enter_context(started("events", "--json"))
        assert "following" in slow.stderr.readline()
        slow.send_signal(signal.SIGSTOP)
        feed, lease = stack.enter_context(node.following()), stack.enter_context(node.new_lease())
        stub = CliqueStub(stack.enter_context(node.new_channel()))
        numbers = []
        for _ in range(count):
            time_out(stub, lease, b"\1" * wire.MAX_NAME)
            numbers.append(next(feed)["sequence"])
        assert numbers == list(range(numbers[0], numbers[0] + count))

        slow.send_signal(signal.SIGCONT)
        while (event := json.loads(slow.stdout.readline()))["name"] != "last":
            if event["sequence"] > numbers[0] + 900:  # there is room again, or soon will be
                time_out(stub, lease, b"last")
        assert re.search(r"missed \d+ events", slow.stderr.readline())


def test_status_can_be_watched(daemon):
    with started("status", "--watch", "--json") as watching:
        first, second = (json.loads(watching.stdout.readline())["daemon"] for _ in range(2))
    assert first["pid"] == daemon.pid and first["uptime_seconds"] < second["uptime_seconds"]


def test_no_tcp_listener_by_default(shared_daemon):
    assert node.tcp_ports(shared_daemon.pid) == []


def test_tcp_listener_offers_health_and_nothing_about_jobs(daemon):
    with node.probe_channel(daemon.health_port) as channel, node.new_lease() as lease:
        health, stub = HealthStub(channel), CliqueStub(channel)
        assert health.Check(HealthCheckRequest(), timeout=30).status == SERVING
        unknown = HealthCheckRequest(service="other")
        assert health.Check.future(unknown).code() == grpc.StatusCode.NOT_FOUND
        assert next(health.Watch(unknown)).status == HealthCheckResponse.SERVICE_UNKNOWN
        for call in (
            stub.Status.future(StatusRequest(token=lease.token)),
            stub.Join.future(node.join_request(lease, b"job")),
        ):
            assert call.code() == grpc.StatusCode.UNIMPLEMENTED


def test_idle_connections_to_the_metrics_port_take_few_threads(daemon):
    def threads():
        return len(os.listdir(f"/proc/{daemon.pid}/task"))

    before = threads()
    with ExitStack() as stack:
        for _ in range(80):
            address = ("127.0.0.1", daemon.metrics_port)
            last = stack.enter_context(socket.create_connection(address, 30))
        assert last.recv(1) == b""
        assert threads() < before + 40
    eventually(lambda: threads() < before + 10)
    assert metrics(daemon)["clique_serving",] == 1


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_finds_the_services_by_reflection(daemon):
    def grpcurl(*arguments):
        command = ["grpcurl", "-plaintext", "-max-time", "30", *arguments]
        return subprocess.check_output(command, text=True)

    unix, tcp = f"unix://{daemon.directory}/grpc.sock", f"127.0.0.1:{daemon.health_port}"
    assert wire.SERVICE in grpcurl(unix, "list").split()
    assert "rpc Join" in grpcurl(unix, "describe", wire.SERVICE)
    assert wire.SERVICE not in grpcurl(tcp, "list")
    for target in (unix, tcp):
        assert json.loads(grpcurl(target, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_health_follows_the_daemon_through_trouble_to_its_stop(capsys):
    with node.own_daemon("--stall-seconds", "0.1", *node.PORTS) as daemon, ExitStack() as stack:
        channels = node.new_channel(), node.probe_channel(node.tcp_ports(daemon.pid)[0])
        unix, tcp = (HealthStub(stack.enter_context(channel)) for channel in channels)
        leaver, *watchers = (stub.Watch(HealthCheckRequest()) for stub in (unix, unix, tcp))

        def heard():
            return [next(watcher).status for watcher in watchers]

        assert next(leaver).status == SERVING and leaver.cancel()
        assert heard() == [SERVING] * 2
        assert (node.command("health"), capsys.readouterr().out) == (0, "SERVING\n")
        limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (1, limits[1]))
        assert heard() == [NOT_SERVING] * 2
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
        assert heard() == [SERVING] * 2
        daemon.terminate()
        assert heard() == [NOT_SERVING] * 2
        assert daemon.wait(30) == 0
        for name in ("health", "status", "events"):
            assert node.command(name) == 1
            assert f"cliqued --dir {daemon.directory}" in capsys.readouterr().err
    assert "Too many open files" in daemon.log.result()


def test_bad_or_taken_address_is_an_error_that_names_it(daemon, tmp_path):
    taken = f"127.0.0.1:{daemon.health_port}"
    for flag, address in [("health", "7420"), ("health", taken), ("metrics", taken)]:
        command = [sys.executable, "-m", "clique_daemon", "--dir", tmp_path]
        done = subprocess.run([*command, f"--{flag}-address", address], capture_output=True)
        assert done.returncode and address.encode() in done.stderr.splitlines()[-1]


def test_doctor_finds_a_sound_node_sound(daemon, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert node.command("doctor", "--json") == 0
    outcomes = {found["check"]: found["outcome"] for found in json.loads(capsys.readouterr().out)}
    assert [outcomes[check] for check in ("daemon", "host", "driver")] == ["ok", "ok", "absent"]


def test_doctor_gives_a_remedy_for_what_is_wrong(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CLIQUE_DIR", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        assert node.command("doctor") == 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    text = capsys.readouterr().out
    assert re.search(r"failed +daemon .*\n +remedy: start one with", text)
    assert re.search(r"warning +limits .* 512 .*\n +remedy: run `ulimit -n", text)


def test_doctor_tells_another_version_from_a_missing_daemon(monkeypatch):
    monkeypatch.setattr(wire, "PROTOCOL_VERSION", 99)
    found = next(host.findings())
    assert found.outcome == "failed" and "protocol 99" in found.detail
    assert "same release" in found.remedy


def test_doctor_outlasts_gpu_checks_that_hang():
    (found,) = gpu_findings(seconds=0.001)
    assert found.outcome == "failed" and "did not finish" in found.detail


@pytest.mark.parametrize(
    ("driver", "outcome"),
    [
        (Driver(803, 13000, 0), "failed"),
        (Driver(0, 13000, 0), "absent"),
        (Driver(0, 11080, 1), "failed"),
        (Driver(0, 12040, 2), "ok"),
    ],
)
def test_doctor_judges_drivers(driver, outcome):
    found = judge_driver(driver)
    assert (found.outcome, bool(found.remedy)) == (outcome, outcome != "ok")

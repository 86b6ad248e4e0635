"""Only the ranks of one job get into its clique."""

import os
import socket
import threading

import numpy as np
import psutil
import pytest

import calls
import clique_client as clique
import nodes
import torch_ranks
from clique_client._bootstrap.job import shared_identity
from harness import caught, eventually

pytestmark = torch_ranks.needs_torch


def listeners():
    found = psutil.Process().net_connections("tcp")
    return [tuple(each.laddr) for each in found if each.status == psutil.CONN_LISTEN]


@pytest.mark.parametrize("differs", ["job", "user", "secret"])
def test_second_job_at_one_port_gets_errors_and_the_first_its_own_sum(cluster, differs, tmp_path):
    first = nodes.unique_id()
    address = first.partition("@")[2]
    names = [first, f"{clique.unique_id()}@{address}"] if differs == "secret" else [None] * 2

    def env(index):
        job, rank = divmod(index, 2)
        variables = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": address.partition(":")[2]}
        run_id = f"job {job * (differs == 'job')}"
        return variables | {"TORCHELASTIC_RUN_ID": run_id} | cluster.env("ab")(rank)

    def body(index):
        if index == 0:
            threading.Thread(
                target=lambda: eventually(listeners) and (tmp_path / "up").touch()
            ).start()
        elif index == 1:
            eventually(lambda: len(list(tmp_path.glob("refused-*"))) == 2, 30)
        else:
            eventually((tmp_path / "up").exists, 30)
            if differs == "user":
                os.geteuid = lambda: 54321
            error = caught(clique.init, names[1], timeout=30)
            (tmp_path / f"refused-{index}").touch()
            return error
        with clique.init(names[0], timeout=60) as comm:
            return comm.all_reduce(np.array([index + 1]))[0]

    *sums, taken, foreign = torch_ranks.run(4, body, env=env)
    assert sums == [3, 3]
    assert type(taken) is clique.UnsupportedError and "a port of its own" in str(taken)
    assert type(foreign) is clique.MismatchError and "another job or user" in str(foreign)


def test_jobs_identity_is_the_same_on_all_its_nodes_and_differs_between_jobs():
    torchrun = {"RANK": "0", "WORLD_SIZE": "4", "TORCHELASTIC_RUN_ID": "x", "MASTER_PORT": "1"}
    srun = {"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "7"}
    mpirun = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4", "PMIX_NAMESPACE": "a"}
    for env, own, other in [
        (torchrun, {"RANK": "3", "TORCHELASTIC_RESTART_COUNT": "2"}, {"TORCHELASTIC_RUN_ID": "y"}),
        (srun, {"SLURM_PROCID": "3"}, {"SLURM_STEP_ID": "1"}),
        (mpirun, {"OMPI_COMM_WORLD_RANK": "3"}, {"PMIX_NAMESPACE": "b"}),
    ]:
        assert shared_identity(env | own) == shared_identity(env) != shared_identity(env | other)


def test_stray_connections_to_every_port_of_a_job_do_it_no_harm(cluster):
    name = nodes.unique_id()

    def stray():
        for address in (found := eventually(listeners)):
            assert address[0] == "127.0.0.1"
            with socket.create_connection(address) as connection:
                connection.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        return len(found)

    def body(rank):
        if rank == 0:
            (thread := threading.Thread(target=stray)).start()
        with clique.init(name, rank=rank, size=2, timeout=30) as comm:
            rank or thread.join()
            assert stray() == 3  # the mesh's, and Gloo's two
            calls.check_all(comm)
            comm.barrier()
            with comm.shrink() as again:
                calls.check_all(again)

    torch_ranks.run(2, body, env=cluster.env("ab"))


def test_mesh_with_another_secret_hears_nothing_and_is_turned_away():
    def body(_):
        from clique_client._multinode.mesh import Mesh

        class Log(list):
            hear = lose = crash = lambda self, *words: self.append(words)

            def tick(self):
                pass

        meshes = [Mesh("127.0.0.1", secret) for secret in ("right", "right", "wrong")]
        logs, addresses = [Log([None]) for _ in meshes], [mesh.address for mesh in meshes]
        for mesh, log in zip(meshes, logs, strict=True):
            mesh.post(mesh.open, "job", log, addresses)
            for address in addresses:
                mesh.post(mesh.send, address, "job", "hello")
        eventually(lambda: all(len(log) == 3 for log in logs))
        first, second, stranger = addresses
        assert set(logs[0][1:]) == {(second, "hello"), (stranger,)}
        assert set(logs[2][1:]) == {(first,), (second,)}
        for mesh in meshes:
            mesh.post(mesh.close, "job"), mesh.post(mesh.close, "")

    torch_ranks.run(1, body)

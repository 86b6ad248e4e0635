"""Two nodes in network namespaces of their own. Each has a veth pair to a third, where this process
passes the frames on late or not at all: not every kernel has netem."""

import ctypes
import os
import queue
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

import harness
import torch_ranks

ADDRESSES = {"a": "10.9.0.1", "b": "10.9.0.2"}
DELAY = 0.01  # each way
_NEW_MOUNTS, _NEW_USER, _NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
_SOL_PACKET, _VNET_HEADER, _RCVBUF_BYTES = 263, 15, 4 << 20
_libc = ctypes.CDLL(None, use_errno=True)


def run(cluster, layout, function, directory, env=None, **options):
    """What `function(rank)` returns on each rank. The link is cut while `directory` has a file
    named "cut". On node a the name "head" is 127.0.1.1, as on Debian."""
    trial = "ip link add name a type veth peer name b && mount --bind /etc/hosts /etc/hosts"
    command = ["unshare", "-Urnm", "sh", "-c", trial]
    if not shutil.which("unshare") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("cannot make namespaces and a veth pair here")

    def variables(rank):
        return cluster.env(layout)(rank) | {"GLOO_SOCKET_IFNAME": ""} | (env(rank) if env else {})

    def be_the_wire(_):
        namespaces = _build(directory)

        def on_its_node(rank):
            _enter(namespaces[layout[rank]], directory / f"hosts-{layout[rank]}")
            return function(rank)

        with harness.Ranks(len(layout), env=variables) as ranks:
            _relay(directory / "cut")
            ranks.start_raw(on_its_node)
            return ranks.results(**options)

    return torch_ranks.run(1, be_the_wire)[0]


def _build(directory):
    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    def new_namespace(flags):
        assert _libc.unshare(flags | _NEW_NETWORK) == 0, os.strerror(ctypes.get_errno())
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    maps = {"setgroups": "deny", "uid_map": f"0 {os.getuid()} 1", "gid_map": f"0 {os.getgid()} 1"}
    wire, namespaces = new_namespace(_NEW_USER), {}
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)
    for node, address in ADDRESSES.items():
        namespaces[node] = new_namespace(0)
        ip(f"link add name eth0 type veth peer name to-{node} netns /proc/{os.getpid()}/fd/{wire}")
        ip(f"address add {address}/24 dev eth0"), ip("link set eth0 up"), ip("link set lo up")
        ip("route add default dev eth0")
        assert _libc.setns(wire, _NEW_NETWORK) == 0
        ip(f"link set to-{node} up")
        head = "127.0.1.1" if node == "a" else ADDRESSES["a"]
        (directory / f"hosts-{node}").write_text(f"127.0.0.1 localhost\n{head} head\n")
    return namespaces


def _enter(namespace, hosts):
    assert _libc.setns(namespace, _NEW_NETWORK) == 0 and _libc.unshare(_NEW_MOUNTS) == 0
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    subprocess.run(["mount", "--bind", os.devnull, "/etc/resolv.conf"], check=False)  # no DNS


def _relay(cut):
    def take(end, line):
        while True:
            frame, (_, _, kind, *_) = end.recvfrom(1 << 17)
            if kind != socket.PACKET_OUTGOING and not cut.exists():
                line.put((time.monotonic() + DELAY, frame))

    def give(end, line):
        for due, frame in iter(line.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            end.send(frame)

    ends = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW) for _ in ADDRESSES]
    for end, node in zip(ends, ADDRESSES, strict=True):
        end.setsockopt(_SOL_PACKET, _VNET_HEADER, 1)  # which keeps offloaded checksums valid
        end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RCVBUF_BYTES)
        end.bind((f"to-{node}", 3))  # every protocol
    for source, target in (ends, ends[::-1]):
        line = queue.SimpleQueue()
        for work, end in ((take, source), (give, target)):
            threading.Thread(target=work, args=(end, line), daemon=True).start()

"""Which of this machine's addresses the other nodes can reach."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

from clique_client._core.errors import UnsupportedError

_SIOCGIFADDR = 0x8915


def resolve(host: str) -> str:
    """Debian gives a machine's own name the address 127.0.1.1, which is not the one that the name
    has on other machines. That is taken to be the chosen interface's, or the default route's."""
    address = str(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4][0])
    if host not in (address, "localhost") and ipaddress.ip_address(address).is_loopback:
        return _chosen() or _by_default_route() or address
    return address


def own_address(rendezvous_host: str | None) -> str:
    """That of the interface which the user has chosen, or else reaches the rendezvous address."""
    if chosen := _chosen():
        return chosen
    try:
        target = resolve(rendezvous_host or socket.gethostname())
    except socket.gaierror:
        return _by_default_route() or "127.0.0.1"
    family = socket.AF_INET6 if ":" in target else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((target, 1))  # it sends nothing
        return str(probe.getsockname()[0])


def _chosen() -> str | None:
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    if name and not _of_interface(name):
        raise UnsupportedError(f"GLOO_SOCKET_IFNAME is {name!r}, which has no address")
    return _of_interface(name) if name else None


def _by_default_route() -> str | None:
    routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
    return next((_of_interface(route[0]) for route in routes if route[1] == "00000000"), None)


def _of_interface(name: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket() as probe:
        request = struct.pack("256s", os.fsencode(name))
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    with contextlib.suppress(OSError):
        for row in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if row[-1] == name and row[3] == "00":  # its scope is global
                return str(ipaddress.IPv6Address(bytes.fromhex(row[0])))
    return None

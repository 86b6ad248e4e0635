"""Prometheus metrics. Anybody who reaches the port reads them, so they name no job and no user."""

import socket
import threading
from collections import Counter as Tally
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, make_wsgi_app

from clique_daemon._servers.health import Health
from clique_daemon._state.events import Event, Kind
from clique_daemon._state.registry import Registry

_MOST_THREADS = 32


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingMixIn, WSGIServer):
    """The library's own server lets any number of idle connections keep a thread for ever."""

    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def verify_request(self, request: object, client_address: object) -> bool:
        return threading.active_count() < _MOST_THREADS

    def handle_error(self, request: object, client_address: object) -> None:
        """A caller that hangs up or says nothing is not worth a traceback."""


class Metrics:
    """Scrapes run on other threads, so they see only the values that `refresh` has copied."""

    def __init__(self, host: str, port: int, registry: Registry, health: Health) -> None:
        self._registry, self._health = registry, health
        own = CollectorRegistry()
        ProcessCollector(registry=own)
        self._events = Counter("clique_events", "Events of the feed", ["kind"], registry=own)
        self._cliques = Gauge("clique_cliques", "Cliques by state", ["state"], registry=own)
        self._leases = Gauge("clique_leases", "Ranks and monitors connected", registry=own)
        self._handles = Gauge("clique_handles", "Descriptors held for ranks", registry=own)
        self._vacant = Gauge("clique_vacant_places", "Places whose rank has gone", registry=own)
        self._newcomers = Gauge("clique_newcomers", "Processes that wait for one", registry=own)
        self._serving = Gauge("clique_serving", "1 while cliques can be formed", registry=own)
        for kind in Kind:
            self._events.labels(kind.value)
        self.refresh()
        try:
            self._server = _Server(host, port)
        except OSError as error:
            raise OSError(f"cannot serve metrics on {host}:{port}: {error}") from error
        self._server.set_app(make_wsgi_app(own))
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.port = self._server.server_port

    def count(self, event: Event) -> None:
        self._events.labels(event.kind.value).inc()

    def refresh(self) -> None:
        users = self._registry.users.values()
        states = Tally(
            "failed" if clique.failure_told else "stalled" if clique.stalled else "running"
            for clique in self._registry.cliques()
        )
        states["forming"] = sum(len(user.forming) for user in users)
        for state in ("forming", "running", "stalled", "failed"):
            self._cliques.labels(state).set(states[state])
        self._leases.set(sum(user.leases for user in users))
        self._handles.set(sum(len(user.handles) for user in users))
        cliques = list(self._registry.cliques())
        across = [each for each in cliques if each.across and each.across.vacant]
        reduced = [c for c in cliques if not c.across and (c.formed.vacant or c.failure_told)]
        self._vacant.set(sum(len(clique.vacancies()) for clique in reduced + across))
        here = sum(len(each) for user in users for each in user.newcomers.values())
        self._newcomers.set(here + sum(len(c.wanted_since) for c in across if c.vacancies()))
        self._serving.set(not self._health.problem)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

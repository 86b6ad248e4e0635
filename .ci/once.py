"""A pytest plugin for runs in several environments: each leaves out what an earlier one passed."""

import os
from pathlib import Path

import pytest

_PASSED = Path(os.environ["CLIQUE_CI_PASSED"])


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    passed = set(_PASSED.read_text().splitlines())
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    with _PASSED.open("a") as file:
        file.writelines(f"{each.nodeid}\n" for each in terminalreporter.stats.get("passed", ()))

"""What pytest loads in every run. Without the flag it imports nothing and hooks no test."""

import importlib

import pytest

from freebench._core.report.results import SEVERITIES


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("freebench")
    group.addoption("--freebench", action="store_true", help="watch each test, and fail those with a numerical finding")
    group.addoption("--freebench-config", metavar="FILE", help="a YAML or JSON file of options")
    group.addoption(
        "--freebench-fail-on", choices=SEVERITIES, default=SEVERITIES[0], help="the least severity that fails"
    )
    group.addoption("--freebench-baseline", metavar="FILE", help="the known findings of each test, which do not fail")
    group.addoption(
        "--freebench-update-baseline", action="store_true", help="write this run's findings there, and fail on none"
    )
    group.addoption(
        "--freebench-out", metavar="FOLDER", default="freebench-out", help="for the pages of the tests that fail"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "freebench(enabled=True, **options): options of freebench.watch for this test")
    if config.getoption("freebench"):
        config.pluginmanager.register(importlib.import_module("freebench._pytest.watcher").Watcher(config))

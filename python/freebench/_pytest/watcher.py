"""Watches each test's call. Under xdist, what a worker finds travels with the test's report."""

import collections
import contextlib
import inspect
import os
import pathlib
import re
import sys
import zlib
from collections.abc import Generator, Iterator
from types import FrameType
from typing import Any

import pytest

from freebench._capture.run import Run, watch
from freebench._core.options import load, updated
from freebench._core.report.changes import failing
from freebench._core.report.results import read_finding
from freebench._core.scratch import scratch_folder
from freebench._engine import native

from . import baseline

_SEEN = pytest.StashKey[dict[str, Any]]()


@contextlib.contextmanager
def _variables_kept(test: Any) -> Iterator[None]:
    """An error counts if its tensor is kept, as in a script's globals. So the test's frame outlives the watch."""
    code, frames = getattr(inspect.unwrap(test), "__code__", None), []

    def look(frame: FrameType, *_: object) -> None:
        if frame.f_code is code:
            frames.append(frame)
            sys.setprofile(None)

    if code is not None and sys.getprofile() is None:
        sys.setprofile(look)
    try:
        yield
    finally:
        if sys.getprofile() is look:
            sys.setprofile(None)
        frames.clear()


class Watcher:
    def __init__(self, config: pytest.Config) -> None:
        def path(name: str) -> pathlib.Path | None:
            return config.invocation_params.dir / given if (given := config.getoption(f"freebench_{name}")) else None

        self._config, self._baseline_file, self._out = path("config"), path("baseline"), path("out") or pathlib.Path()
        self._root = f"{config.rootpath}{os.sep}"
        self._severity = config.getoption("freebench_fail_on")
        self._updates = config.getoption("freebench_update_baseline")
        self._counts: collections.Counter[str] = collections.Counter()
        self._unchecked: collections.Counter[str] = collections.Counter()
        try:
            if self._updates and not self._baseline_file:
                raise ValueError("--freebench-update-baseline needs --freebench-baseline FILE")
            if not isinstance(updated(load(self._config), {}), native.Options):
                raise ValueError(f"config: {self._config} has the task grad_probe, which checks nothing")
            file = self._baseline_file
            self._known = baseline.load(file) if file and (file.exists() or not self._updates) else {}
        except (ValueError, OSError) as error:
            raise pytest.UsageError(f"freebench: {error}") from None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        __tracebackhide__ = True
        markers = list(item.iter_markers("freebench"))[::-1]
        options = {key: value for each in markers for key, value in each.kwargs.items()}
        if any(each.args for each in markers):
            pytest.fail("freebench: its marker takes keywords, such as enabled=False or ignore='op=log'", pytrace=False)
        if not options.pop("enabled", True):
            return (yield)
        with scratch_folder() as scratch:
            run = watch(config=self._config, **{"quiet": True, **options, "out": scratch})
            run._writes_page = False
            with _variables_kept(getattr(item, "function", None)), run:
                result = yield
            report = run._report()
            findings = [self._portable(each) for each in report["findings"]]
            known = map(read_finding, self._known.get(item.nodeid, []))
            is_failure = not self._updates and bool(failing(map(read_finding, findings), known, self._severity))
            item.stash[_SEEN] = {"findings": findings, "coverage": report["coverage"], "fails": is_failure}
            if is_failure:
                pytest.fail(f"{run.summary()}  page: {self._kept(run, scratch, item.nodeid)}", pytrace=False)
        return result

    def _portable(self, finding: dict[str, Any]) -> dict[str, Any]:
        """A baseline is committed, so it holds no stack, and no path of one checkout."""
        return finding | {"file": finding["file"].removeprefix(self._root), "stack": [], "path": [], "reproducer": ""}

    def _kept(self, run: Run, scratch: pathlib.Path, test: str) -> pathlib.Path:
        folder = (
            self._out / f"{re.sub(r'[^A-Za-z0-9_.]+', '-', test)[-100:].strip('-.')}-{zlib.crc32(test.encode()):08x}"
        )
        run._write_page()
        with contextlib.suppress(OSError):
            for file in scratch.rglob("[!.]*"):
                if file.is_file():
                    native.write_own(folder / file.relative_to(scratch), file.read_bytes())
        return native.find_own(folder / "report.html")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "call" and _SEEN in item.stash:
            report.freebench = item.stash[_SEEN]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if seen := getattr(report, "freebench", None):
            coverage = seen["coverage"]
            self._counts.update(
                tests=1, calls=coverage["checked"], idle=int(not coverage["checked"]), failed=int(seen["fails"])
            )
            self._counts["excused"] += bool(seen["findings"]) and not seen["fails"]
            for counts in (coverage["skipped"], coverage["failed"], coverage["unseen"]):
                self._unchecked.update(counts)
            self._unchecked += collections.Counter({"twins dropped": coverage["twins_dropped"]})
            if self._updates:
                self._known[report.nodeid] = seen["findings"]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._updates and self._baseline_file and not hasattr(session.config, "workerinput"):
            baseline.save(self._baseline_file, self._known)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        counts = self._counts
        terminalreporter.write_line(
            f"freebench: {counts['calls']} calls checked in {counts['tests']} tests. {counts['failed']} failed by a "
            f"finding, {counts['excused']} have findings that do not fail, and {counts['idle']} had nothing to check"
        )
        if self._unchecked:
            reasons = ", ".join(f"{count} {reason}" for reason, count in self._unchecked.most_common())
            terminalreporter.write_line(f"  not checked: {reasons}")
        if self._updates:
            terminalreporter.write_line(f"  baseline: {self._baseline_file}")

"""The plugin behind `pytest -p workbench.testing`: findings by test, and a baseline of times."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from workbench.analysis.timing import schedule
from workbench.core.findings import Finding, grouped
from workbench.core.process import files
from workbench.core.release import __version__
from workbench.core.text import duration
from workbench.core.trace import Trace
from workbench.runners.emulate import LOG_VARIABLE, Log, listeners

FORMAT, VERSION = "nki-workbench baseline", 1
_UPDATE = "--workbench-update-baseline"
_SECONDS_FOR_THREADS = 2.0  # that a test leaves running. A pool's idle workers never end
_KERNEL_FAILED_IN_THREAD = r"error:[\s\S]*KernelError:pytest.PytestUnhandledThreadExceptionWarning"
_CHANGES = pytest.StashKey[list[str]]()

Times = dict[str, float]  # a test's modelled nanoseconds, summed by kernel and setting


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("workbench", "NKI kernels").addoption
    add("--workbench-strict", action="store_true", help="fail a test at a finding not accepted")
    add("--workbench-baseline", metavar="FILE", help="fail a test whose modelled time has grown")
    add(_UPDATE, action="store_true", help="store the passing tests' times in the baseline")
    add(
        "--workbench-tolerance",
        type=float,
        default=2.0,
        metavar="PERCENT",
        help="how much a modelled time may grow (default: 2)",
    )


def pytest_configure(config: pytest.Config) -> None:
    try:
        config.pluginmanager.register(_Session(config))
    except (OSError, ValueError) as error:
        raise pytest.UsageError(f"workbench: {error}") from None


@dataclass
class Baseline:
    tests: dict[str, Times] = field(default_factory=dict)
    workbench: str = __version__  # whose latency model gave the oldest of the times

    @classmethod
    def read(cls, path: Path) -> Baseline:
        with files.reading_json(path, "a baseline", FORMAT, VERSION) as record:
            return files.from_record(cls, record)

    def write(self, path: Path) -> None:
        tests = dict(sorted(self.tests.items()))
        files.write_json(path, FORMAT, VERSION, workbench=self.workbench, tests=tests)


class _Session:
    """What a test found travels on its report, which pytest-xdist brings back from a worker."""

    def __init__(self, config: pytest.Config) -> None:
        option = config.option
        self._strict, self._updates = option.workbench_strict, option.workbench_update_baseline
        self._tolerance = option.workbench_tolerance / 100
        if not self._tolerance >= 0:
            raise ValueError("--workbench-tolerance must be 0 or more")
        self._path, self._baseline = None, Baseline()
        if option.workbench_baseline:
            self._path = config.rootpath / files.users_path(option.workbench_baseline)
            if self._path.exists():
                self._baseline = Baseline.read(self._path)
            elif not self._path.parent.is_dir():
                raise ValueError(f"there is no folder {self._path.parent} to hold the baseline")
            elif not self._updates:
                raise ValueError(f"there is no {self._path}. Make it with {_UPDATE}")
        elif self._updates:
            raise ValueError(f"{_UPDATE} needs --workbench-baseline FILE")
        self._not_updated = set(self._baseline.tests)
        self._config = config
        self._unjudged: list[Finding] = []
        self._unshown: list[Finding] = []
        self._of_fixtures: dict[str, list[Finding]] = {}  # they count for each test that uses one
        self._times: Counter[str] = Counter()
        self._lines: list[str] = []
        self._log: Log | None = None
        cleanup = contextlib.ExitStack()
        config.add_cleanup(cleanup.close)
        listeners.append(self._hear)
        cleanup.callback(listeners.remove, self._hear)
        if getattr(option, "dist", "no") == "no":  # or else pytest-xdist's workers each have a log
            self._log = Log(cleanup.enter_context(files.scratch_folder()))
            patch = cleanup.enter_context(pytest.MonkeyPatch.context())
            patch.setenv(LOG_VARIABLE, self._log.environment[LOG_VARIABLE])
        if self._strict:
            config.addinivalue_line("filterwarnings", _KERNEL_FAILED_IN_THREAD)

    def _hear(self, trace: Trace | None, findings: Sequence[Finding]) -> None:
        self._unjudged += findings
        self._unshown += findings
        if self._path and trace is not None:
            setting = f"{trace.kernel} on {trace.target}, LNC {trace.lnc}"
            self._times[setting] += round(schedule(trace).total_ns)

    def _hear_children(self) -> None:
        for launch in self._log.new_launches() if self._log else ():
            if launch.finished and launch.process != os.getpid():
                self._hear(None, launch.findings)

    def _faults(self, fixtures: Sequence[str] = ()) -> list[str]:
        """What fails a strict run, of all that was found since the last call."""
        self._hear_children()
        found, self._unjudged = self._unjudged, []
        found += [finding for name in fixtures for finding in self._of_fixtures.get(name, ())]
        return [repr(f) for f in grouped(dict.fromkeys(found)) if self._strict and not f.accepted]

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, Any]:
        before = len(self._unjudged)
        value = yield
        self._hear_children()
        self._of_fixtures[fixturedef.argname] = self._unjudged[before:]
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._of_fixtures.pop(fixturedef.argname, None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._times.clear()  # a shared fixture's launches would count for whichever test is first
        earlier = set(threading.enumerate())
        try:
            yield
        except pytest.skip.Exception:
            raise  # what it found so far fails its teardown
        except BaseException:
            self._faults()  # it has failed already, or was meant to
            raise
        deadline = time.monotonic() + _SECONDS_FOR_THREADS
        for thread in set(threading.enumerate()) - earlier if self._strict else ():
            thread.join(0 if thread.daemon else max(deadline - time.monotonic(), 0))
        faults = self._faults(getattr(item, "fixturenames", ()))
        faults += [text for text, fails in self._changes(item.nodeid) if fails]
        if faults:
            pytest.fail("\n".join(faults), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        yield
        if faults := self._faults():
            pytest.fail("\n".join(faults), pytrace=False)

    def _changes(self, test: str) -> Iterator[tuple[str, bool]]:
        """Each time that differs from the baseline, and whether that fails the test."""
        if self._updates or not self._path:
            return
        now, stored = self._times, self._baseline.tests.get(test, {})
        gone, new = [s for s in stored if s not in now], [s for s in now if s not in stored]
        pairs = {s: (now[s], stored[s]) for s in now if s in stored}
        label, new_ns = ", ".join(new), sum(now[setting] for setting in new)
        if gone and new:  # as when a kernel is renamed
            pairs[f"{label}, in place of {', '.join(gone)}"] = new_ns, sum(stored[s] for s in gone)
        elif new:
            text = f"{label}: {duration(new_ns)} modelled, and not in the baseline yet"
            yield f"{text}. To add it, pass {_UPDATE}", self._strict or bool(stored)
        elif gone:
            yield f"{', '.join(gone)}: in the baseline, but not launched", self._strict
        for label, (ns, before) in pairs.items():
            if abs(ns - before) > self._tolerance * before:
                text = f"{label}: {duration(ns)} modelled, but {duration(before)} in the baseline"
                if self._baseline.workbench != __version__:
                    text += f", which dates from the model of workbench {self._baseline.workbench}"
                yield f"{text}. To accept that, pass {_UPDATE}", ns > before

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if call.when == "call":
            report.workbench_times = dict(self._times)
            item.stash[_CHANGES] = [text for text, _ in self._changes(item.nodeid)]
        elif call.when == "teardown":
            lines = [*map(repr, grouped(self._unshown)), *item.stash.get(_CHANGES, ())]
            report.workbench_lines = [f"{item.nodeid}: {line}" for line in lines]
            report.workbench_failed_late = self._strict and report.failed
            self._unshown = []
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._lines += getattr(report, "workbench_lines", ())
        terminal: Any = self._config.pluginmanager.get_plugin("terminalreporter")
        if terminal and getattr(report, "workbench_failed_late", False):
            # pytest would count such a test as passed, beside the error of its teardown.
            passed = terminal.stats.get("passed", [])
            passed[:] = [other for other in passed if other.nodeid != report.nodeid]
        if self._updates and report.when == "call" and report.passed:
            self._baseline.tests.pop(report.nodeid, None)
            self._not_updated.discard(report.nodeid)
            if times := getattr(report, "workbench_times", None):
                self._baseline.tests[report.nodeid] = times

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._faults():
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        self._lines += [f"outside any test: {finding!r}" for finding in grouped(self._unshown)]
        if self._path and self._updates and not hasattr(session.config, "workerinput"):
            if not self._not_updated:
                self._baseline.workbench = __version__
            self._baseline.write(self._path)
            self._lines.append(f"{self._path} holds {len(self._baseline.tests):,} tests' times")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("workbench")
            terminalreporter.write_line("\n".join(self._lines))

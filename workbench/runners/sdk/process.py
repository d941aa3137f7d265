"""Runs the SDK's programs so that none outlives us, and turns their failures into findings."""

import atexit
import contextlib
import functools
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from workbench.core.findings import Finding, Line
from workbench.core.platform.environment import TIMEOUT_VARIABLE, find_devices, timeout_seconds
from workbench.core.platform.installed_sdk import Sdk
from workbench.core.process.files import scratch_folder
from workbench.core.process.progress import progress_bar
from workbench.core.rules import COMPILER_CODE, RULES, Rule
from workbench.runners.sdk import worker

QUIET_SECONDS = 3.0  # progress is shown only after this long
IDLE_SECONDS = 30.0  # after so long without a launch, a worker frees its core

_POLL_SECONDS = 0.01

Process = subprocess.Popen[bytes]


def claims_folder() -> str:
    """Where this user's processes claim the cores."""
    return os.path.join(tempfile.gettempdir(), f"workbench-cores-{os.getuid()}")


def _end(process: Process) -> None:
    """Also after a clean exit or a crash: the compiler's children may still be there."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


class Supervisor:
    """The programs of one launch, or of one measurement. They share a folder and a deadline."""

    def __init__(self, title: str, folder: Path, environment: Mapping[str, str]) -> None:
        self.folder, self.environment = folder, environment
        self.log = folder / worker.LOG
        self.seconds = timeout_seconds()
        self._title = title
        self._start = time.monotonic()

    @property
    def stage(self) -> str:
        return (self.folder / worker.STAGE).read_text()

    @functools.cached_property
    def lasting_log(self) -> Path:
        """A name for the log that outlasts the session."""
        self.log.touch()
        if not self.log.is_relative_to(session().scratch):
            return self.log
        (link := Path(tempfile.mkdtemp(prefix="workbench-"), worker.LOG)).hardlink_to(self.log)
        return link

    def begin(self, stage: str) -> None:
        (self.folder / worker.STAGE).write_text(stage)

    def start(self, command: Sequence[str], **variables: str) -> Process:
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                cwd=self.folder,
                env={**self.environment, **variables},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def run(self, command: Sequence[str], **variables: str) -> int:
        process = self.start(command, **variables)
        try:
            self.wait(lambda: process.poll() is not None)
        finally:
            _end(process)
        return process.returncode

    def wait(self, is_done: Callable[[], object]) -> None:
        """Raises TimeoutError at the deadline."""
        with progress_bar(bar_format="{desc}", delay=QUIET_SECONDS) as line:
            while not is_done():
                elapsed = time.monotonic() - self._start
                if elapsed > self.seconds:
                    raise TimeoutError
                status = f"{self._title}: {self.stage}, {elapsed:.0f} s so far"
                line.set_description_str(status, refresh=False)
                line.update()
                time.sleep(_POLL_SECONDS)


class Session:
    """What one Python process keeps between launches. Its threads take turns."""

    def __init__(self) -> None:
        self._exits = contextlib.ExitStack()
        self.scratch = self._exits.enter_context(scratch_folder())
        self.binaries: dict[str, dict[str, Any]] = {}  # by all that went into their compile
        self.last_reset = 0.0  # of the cores, by the monotonic clock
        self.turn = threading.Lock()
        self._imported: dict[str, int] = {}  # each file that a worker has read, as it was then
        self._worker: Process | None = None
        self._setting: object = None
        atexit.register(self.close)

    def close(self) -> None:
        self._dismiss()
        self._exits.close()

    def _dismiss(self) -> None:
        if self._worker:
            _end(self._worker)
        self._worker = None

    def forget_if_edited(self) -> None:
        """A library, or a module that a kernel's body imports, stays loaded in a worker."""
        files = self._imported.items()
        if any(os.path.exists(f) and os.stat(f).st_ctime_ns != then for f, then in files):
            self._dismiss()
            self.binaries, self._imported = {}, {}

    def serve(self, python: str, supervisor: Supervisor) -> dict[str, Any]:
        """The result of the job in the supervisor's folder. After a crash, only a "status"."""
        setting = python, supervisor.environment
        if setting != self._setting:  # the SDK reads its settings as it is imported
            self._dismiss()
        supervisor.begin(starting := "starting the SDK")
        artifacts, file = self.scratch / "artifacts", supervisor.folder / worker.RESULT
        artifacts.mkdir(exist_ok=True)
        is_new, self._setting = self._worker is None, setting
        command = [python, worker.__file__, claims_folder(), str(IDLE_SECONDS)]
        try:
            process = self._worker or supervisor.start(command, NKI_ARTIFACTS_DIR=str(artifacts))
            self._worker = process
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), f"{json.dumps(str(file.parent))}\n".encode())
            supervisor.wait(lambda: file.exists() or process.poll() is not None)
        finally:
            if not file.exists():
                self._dismiss()
            if artifacts.exists():  # the compiler refuses a folder that has been used
                shutil.move(artifacts, tempfile.mkdtemp(dir=supervisor.folder))
        if not file.exists():
            has_retired = not is_new and supervisor.stage == starting  # to free its core
            status = {"status": process.returncode}
            return self.serve(python, supervisor) if has_retired else status
        result: dict[str, Any] = pickle.loads(file.read_bytes())
        self._imported = result["imported"] | self._imported
        if result["has_core"] and not result["had_core"]:
            self.last_reset = time.monotonic()
        if "error" in result and result["has_core"] and worker.find_neff(supervisor.folder):
            self._dismiss()  # after a fault on the device, only a new runtime is known to be sound
        return result


session = functools.cache(Session)
os.register_at_fork(after_in_child=session.cache_clear)


# Faults of the machine, which say nothing about the kernel, by their codes.
SET_UP_FAULTS = {
    "device-busy": "Another process holds the NeuronCores, and `neuron-ls` lists it. End it, or "
    "choose a free core with NEURON_RT_VISIBLE_CORES",
    "missing-tool": "`workbench doctor` checks the installation. The compiler must be beside nki, "
    "and needs the system's package libarchive13",
    "no-device": "Install or upgrade aws-neuronx-dkms, on a Trainium instance",
    "no-runtime": "`workbench doctor` says how to install it",
    "sdk-crash": "If memory ran out, try a smaller kernel; otherwise this is a fault in the SDK",
    "timeout": f"Raise {TIMEOUT_VARIABLE} if it needs more",
}
# The emulator cannot foresee these. Its own rules explain the compiler's other codes.
_CURES = SET_UP_FAULTS | {
    "out-of-bounds": "An indirect DMA had an index outside its tensor",
    "wont-compile": "The hardware lacks this form, such as a first partition of 16",
    "NCC_EBVF030 NCC_EVRF007 NCC_EXTP004": "Too many instructions: use larger tiles or fori_loop",
    "NCC_EVRF059 NCC_EMNK001": "A kernel's cached file has gone: clear the NKI cache",
    "NCC_EVRF065": "This nki is too old for this neuronx-cc: install both from one SDK release",
    "NCC_EVRF067 NCC_ENKI006": "A kernel's path lacks the / after {nki_cache}: trace it again",
    "NCC_ENKI003": "The kernel was traced for more cores than the graph has: give both one LNC",
    "NCC_IBIR182": "Something is read before it is written: stage collectives in named buffers",
    "NCC_IDRV077": "The compiler's folder is not empty: see whether the kernel launches another",
    "NCC_INKI016": "A kernel of the NKI Library refuses arguments that fail this condition",
    "NCC_IXLV002": "At LNC 2 both cores must make the same shared buffers and barriers, in order",
}
_LOOK_UP = "Look the code up under 'Neuron Compiler Error Codes' in AWS's documentation"

# What the SDK prints without a compiler's code, by the code that it gets.
_SIGNS = {
    "device-busy": r"Neuron ?Core\(s\) not available",
    "no-device": r"Unable to determine Neuron Driver version|requires Neuron Driver version",
    "missing-tool": r"neuronx-cc.*(not found|No such file)|No such file.*neuronx-cc"
    r"|can't open file .*/None'|libarchive\.so",
    "out-of-bounds": "NRT_EXEC_OOB",
    "wont-compile": "failed verification",
}

_MERE_NOTICE = re.compile(r"\b(WARN|WARNING|INFO|DEBUG)\b")
_SHIPPED_LINE = re.compile(r"(shipped_\w+)\.py(?:\", line |\"?:)(\d+)")
_LONGEST_QUOTE = 400


@dataclass
class Failure:
    """One failed run. Each finding gives the cause, what to do and the path of the full log."""

    supervisor: Supervisor
    files: Mapping[str, str]
    place: Line

    def finding(self, code: str, cause: str, cure: str = "", at: Line | None = None) -> Finding:
        cause = cause.partition(" - Please open")[0].strip().rstrip(".")
        quote = cause if len(cause) <= _LONGEST_QUOTE else cause[:_LONGEST_QUOTE] + " [...]"
        rule, usual_cure = _rule_of(code)
        cure = f"{cure or usual_cure}. Full log: {self.supervisor.lasting_log}"
        return replace(rule.finding(quote, [at or self.place], cure), code=code)

    def of_error(self, error: str, sdk: Sdk) -> list[Finding]:
        """The worker caught an exception from the SDK."""
        if known := self.recognised(error):
            return known
        place = self._place_in(self.supervisor.log.read_text(errors="replace"))
        no_runtime = "nki.runtime is not available" in error
        if (no_runtime or re.search(r"\bNRT", error.upper())) and not find_devices().chips:
            cure = "This machine shows no Neuron device: use runner='simulator' or 'emulator'"
            return [self.finding("no-device", error, cure, place)]
        if no_runtime:
            return [self.finding("no-runtime", error, f"To mend it, {sdk.nrtpy_cure}")]
        return [self.finding("sdk-error", error, RULES["sdk-error"].cure, place)]

    def of_program(self, error: OSError) -> Finding:
        """A program did not start, or did not end in time."""
        if isinstance(error, TimeoutError):
            seconds, stage = self.supervisor.seconds, self.supervisor.stage
            return self.finding("timeout", f"the run was ended after {seconds:g} s, while {stage}")
        return self.finding("missing-tool", f"a program or a file failed ({error})")

    def of_crash(self, status: int) -> list[Finding]:
        """The worker ended without a result."""
        how = f"exit status {status}" if status >= 0 else f"'{signal.strsignal(-status)}'"
        cause = f"the SDK's process ended with {how} while {self.supervisor.stage}"
        return [*self.recognised(), self.finding("sdk-crash", cause)]

    def recognised(self, error: str = "") -> list[Finding]:
        """The compiler's codes and the runtime's known messages, each at its first mention."""
        text = self.supervisor.log.read_text(errors="replace")
        lines = error.splitlines()
        lines += [line for line in text.splitlines() if not _MERE_NOTICE.search(line)]
        found: dict[str, Finding] = {}
        for line in lines:
            signs = [code for code, sign in _SIGNS.items() if re.search(sign, line)]
            for code in COMPILER_CODE.findall(line) + signs:
                if code not in found:
                    place = self._place_in(line) or self._place_in(text)
                    found[code] = self.finding(code, line, at=place)
        return list(found.values())

    def _place_in(self, text: str) -> Line | None:
        """The user's line that is mentioned last: in a traceback, the innermost."""
        places = [(m, int(line)) for m, line in _SHIPPED_LINE.findall(text) if m in self.files]
        return (self.files[places[-1][0]], places[-1][1]) if places else None


def _rule_of(code: str) -> tuple[Rule, str]:
    """The rule behind a code, and the cure of each cause that is known."""
    rules = [rule for _, rule in sorted(RULES.items()) if code in rule.compiler_codes]
    causes = ". ".join(f"A known cause: {rule.fault}. {rule.cure}" for rule in rules)
    own = next((cure for codes, cure in _CURES.items() if code in codes.split()), _LOOK_UP)
    return rules[0] if len(rules) == 1 else RULES["sdk-error"], causes or own


def explained_by(faults: Sequence[Finding], emulated: Sequence[Finding]) -> list[Finding]:
    """The SDK's faults, then the emulator's findings. The compiler seldom names a line, so a
    fault that the emulator knows by the same code takes the emulator's."""

    def located(fault: Finding) -> Finding:
        twins = [
            f for f in emulated if f.is_in((fault.rule, fault.code)) or fault.code in f.message
        ]
        places = [(twin.file, twin.line) for twin in twins]
        if not (twins and fault.code.startswith("NCC_")) or (fault.file, fault.line) in places:
            return fault
        return replace(fault, stack=twins[0].stack)

    return [*map(located, faults), *emulated]

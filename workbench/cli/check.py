"""Judge candidate kernels against one problem, each in a process of its own.

PROBLEM defines inputs(), which returns a tuple, and reference(*inputs). It may set rtol and atol.
Each CANDIDATE defines kernel. The exit status is 0 if all are right. The limits stop mistakes:
this is no sandbox for hostile code.
"""

import argparse
import json
import os
import runpy
import sys
import traceback
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from workbench.analysis.dependence import keeps_dst
from workbench.cli.exec.formats import finding_record, stdout_to_stderr
from workbench.core.arguments import integer
from workbench.core.findings import ERROR, Finding, KernelError, short_place
from workbench.core.platform.environment import MAX_PYTHON_SECONDS_VARIABLE
from workbench.core.text import duration
from workbench.core.trace import Trace
from workbench.core.values.comparing import check_tolerances, tensors_in
from workbench.runners.emulate import emulator_settings
from workbench.studies.correctness import expect, run_against, stored_to
from workbench.studies.sweep.running import check_timeout, isolated

FORMAT, VERSION = "nki-workbench check", 1
_NOT_JUDGED = ("emulator-limit", "not-emulated")  # they say nothing of what a device would do

Row = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problem", metavar="PROBLEM.py")
    add("candidates", metavar="CANDIDATE.py", nargs="+")
    add("--target", help="trn1, inf2, trn2, trn3, or an instance type")
    add("--lnc", type=int, metavar="N", help="the cores of a launch: 1 or 2")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each (default: 300)")
    add(
        "--memory", type=float, metavar="GIB", help="for each (default: the jobs share half of all)"
    )
    add("--jobs", type=int, default=1, metavar="N", help="how many run at once")
    add("--format", choices=("text", "json"), default="text", help="json gives a line for each")


def run(arguments: argparse.Namespace) -> int:
    jobs, seconds = integer("--jobs", arguments.jobs, 1), check_timeout(arguments.timeout)
    share = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 / jobs
    memory = share if arguments.memory is None else arguments.memory * 2**30
    if not 0 < memory < 2**62:
        raise ValueError(f"--memory must be a number of GiB above 0, not {arguments.memory}")
    emulator_settings(arguments.target, arguments.lnc)  # refuses bad ones before anything runs
    with stdout_to_stderr():
        problem = _problem(arguments.problem, {"target": arguments.target, "lnc": arguments.lnc})

    def row_of(file: str) -> Row:
        try:
            return isolated(_judged, file, *problem, seconds=seconds, memory=int(memory))
        except (TimeoutError, ChildProcessError) as error:
            return _row(file, "timeout" if isinstance(error, TimeoutError) else "error", str(error))

    all_right = True
    with ThreadPool(jobs) as pool:  # whose threads do not hold up Ctrl-C
        for row in pool.imap(row_of, arguments.candidates):
            all_right &= row["status"] == "right"
            time = f", {duration(row['modelled_ns'])} modelled" if row["modelled_ns"] else ""
            text = f"{row['file']}: {row['status']}{time}: {' '.join(row['message'].split())}"
            print(json.dumps(row) if arguments.format == "json" else text, flush=True)
    return int(not all_right)


def _defined_in(file: str, *names: str) -> dict[str, Any]:
    """As when Python runs the file, its neighbours can be imported."""
    sys.path.insert(0, str(Path(file).absolute().parent))
    found = runpy.run_path(file)
    for name in names:
        if not callable(found.get(name)):
            raise ValueError(f"{file} must define a function {name}")
    return found


def _problem(file: str, options: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of `run_against` that follow the kernel."""
    try:
        defined = _defined_in(file, "inputs", "reference")
        if not isinstance(inputs := defined["inputs"](), tuple | list):
            raise TypeError(f"inputs() must return a tuple, not a {type(inputs).__name__}")
        tolerances = {name: defined.get(name) for name in ("rtol", "atol")}
        check_tolerances(**tolerances)
        expected = expect(defined["reference"], inputs, {}, {})
    except (Exception, SystemExit) as error:
        raise ValueError(f"the problem cannot be set up: {_in_words(error, file)}") from None
    return tuple(inputs), {**options, "runner": "emulator"}, expected, *tolerances.values()


def _in_words(error: BaseException, file: str) -> str:
    frames = (f for f in traceback.extract_tb(error.__traceback__)[::-1] if f.filename == file)
    place = next((f"{short_place(file, frame.lineno or 0)}: " for frame in frames), "")
    kind = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    return f"{place}{kind}: {error}"


def _row(file: str, status: str, message: str, findings: Any = ()) -> Row:
    records = [finding_record(replace(finding, accepted=False), Path.cwd()) for finding in findings]
    row = {"format": FORMAT, "version": VERSION, "file": file, "status": status, "message": message}
    return row | {"modelled_ns": None, "range_ns": None, "findings": records, "advice": []}


def _refusal(file: str, findings: list[Finding]) -> Row:
    """Whatever its comments accept."""
    first = replace(next((f for f in findings if f.severity == ERROR), findings[0]), accepted=False)
    return _row(file, "error" if first.code in _NOT_JUDGED else "refused", repr(first), findings)


def _judged(file: str, inputs: Any, options: Any, expected: Any, *tolerances: Any) -> Row:
    os.environ[MAX_PYTHON_SECONDS_VARIABLE] = str(10**9)  # --timeout decides
    try:
        kernel = _defined_in(file, "kernel")["kernel"]
        result, verdict = run_against(kernel, inputs, options, expected, *tolerances)
        trace, timeline = result.trace, result.timeline
        assert verdict is not None and trace is not None and timeline is not None
        if any(finding.severity == ERROR for finding in result.findings):
            return _refusal(file, result.findings)
        if expected.arguments is None and (changed := ", ".join(sorted(stored_to(trace)))):
            fault = f"it changes its input {changed}, and the reference does not work in place"
        elif len(trace.outputs) < len(tensors_in(result.output)) or _is_constant(trace):
            fault = "its output is computed on the host, and not by the device from its inputs"
        elif not verdict.correct:
            fault = verdict.message
        else:
            times = {"modelled_ns": timeline.total_ns, "range_ns": list(timeline.range_ns)}
            more = {"advice": [advice._asdict() for advice in timeline.advice]}
            return _row(file, "right", verdict.message, result.findings) | times | more
        return _row(file, "wrong", fault, result.findings)
    except KernelError as error:
        return _refusal(file, error.findings)
    except BaseException as error:
        return _row(file, "error", _in_words(error, file))


def _is_constant(trace: Trace) -> bool:
    """Whether an output comes from an array that Python made, and from no input."""
    roles = {buffer: {buffer.role} for buffer in trace.buffers}
    for step in trace:
        read = set().union(*(roles[region.buffer] for region in step.reads))
        if "input" in read and not step.writes:
            return False  # it steers the run through a register
        for region in step.writes:
            is_replaced = region.covers_buffer and not keeps_dst(step)
            roles[region.buffer] = read if is_replaced else read | roles[region.buffer]
    return any(roles[region.buffer] - {"local"} == {"constant"} for region in trace.outputs)

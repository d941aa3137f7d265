"""A pytest plugin that runs the cases of AWS's nki-library on the emulator, for conformance.py.

The library's tests hand each launch to a `test_manager`, which would compile it and send it to a
device. This one emulates it on each NKI version, compares it with the test's own reference, and
adds a line to a log. Cases that the log has already are left out, so that a run can be resumed.
"""

from __future__ import annotations

import copy
import functools
import gc
import inspect
import json
import math
import random
import re
import resource
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import MagicMock

import ml_dtypes
import numpy as np
import pytest
from _pytest.runner import runtestprotocol

import workbench as wb
from workbench.core.values import dtypes

# What the library's harness imports to reach devices and dashboards.
_SERVICES = (
    "aws_embedded_metrics.logger.metrics_context aws_embedded_metrics.serializers.log_serializer "
    "fabric2 paramiko plotext pytest_html pytest_html.extras test.utils.host_management "
    "test.utils.s3_utils test.utils.sqs_emitter test.utils.test_orchestrator"
)
# In place of the packed types of AWS's neuron_dtypes: a record whose one field names the type.
_PACKED = {
    str(dtype): np.dtype([(str(dtype), dtype.storage)]) for dtype in dtypes.ALL if dtype.is_packed
}
_MOST_BYTES = 10**10  # some references would take more memory than a laptop has
_TOO_SLOW = "out of time"
_LAUNCHES, _CHIP = pytest.StashKey[list[dict[str, Any]]](), pytest.StashKey[str]()


def _element_of(packed: np.dtype[Any]) -> Any:
    return getattr(ml_dtypes, packed.names[0].removesuffix("_x4"))  # type: ignore[index]


def _static_cast(values: Any, dtype: Any) -> np.ndarray:
    """Four neighbours along the last axis make one packed value, the first in its lowest bits."""
    values, dtype = np.asarray(values), np.dtype(dtype)
    if values.dtype.names:
        codes = np.ascontiguousarray(values).view(np.uint8)
        if values.itemsize == 2:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(*values.shape[:-1], -1)
        values = codes.view(_element_of(values.dtype))
    if not dtype.names:
        return values.astype(dtype)
    codes = values.astype(_element_of(dtype), order="C").view(np.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4 if dtype.itemsize == 2 else codes).view(dtype)


sys.modules.update({name: MagicMock() for name in _SERVICES.split()})
np.sctypeDict.update(_PACKED)  # type: ignore[arg-type]
dtypes._BY_NAME.update({str(record): dtypes.as_dtype(name) for name, record in _PACKED.items()})
sys.modules["neuron_dtypes"] = sys.modules["neuronxcc.starfish.support.dtype"] = MagicMock(
    static_cast=_static_cast,
    sizeinbytes=lambda dtype: dtypes.as_dtype(dtype).itemsize,
    finfo=lambda dtype: ml_dtypes.finfo(np.dtype(dtype)),
    is_float_type=lambda dtype: np.dtype(dtype).kind not in "iub",
    **_PACKED,
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cases-log", type=Path)
    parser.addoption("--cases-nki-version", action="append")
    parser.addoption("--cases-minutes", type=float, help="of CPU time, for all cases")
    parser.addoption("--case-seconds", type=float, help="of CPU time, for each stage of one case")


def _matches(output: Any, expected: Any, rank: int) -> bool:
    """By the library's own measure, which reads each output's bytes as the test declares them."""
    from test.integration.nkilib.utils.comparators import maxAllClose

    given = expected.golden_output
    golden = given.for_rank(rank) if hasattr(given, "for_rank") else getattr(given, "golden", given)
    declared = getattr(given, "output_ndarray", golden)
    outputs = output if isinstance(output, list | tuple) else [output]
    outputs = [each for each in outputs if each is not None]
    if len(outputs) < len(golden):
        return False
    for got, name in zip(outputs, declared, strict=False):
        if (want := golden.get(name)) is None:  # an output that the test does not look at
            continue
        data = np.ascontiguousarray(got).reshape(-1).view(np.uint8)
        if hasattr(want, "validator"):
            is_right = want.validator(None).validate(data)
        else:
            got = data.view(declared[name].dtype).reshape(want.shape)
            pair = (_static_cast(each, np.float32) for each in (got, want))
            is_right = maxAllClose(*pair, expected.relative_accuracy, expected.absolute_accuracy)
        if not is_right:
            return False
    return True


def _outcome(by_rank: list[Any], case: Any) -> str:
    expected = case.validation_args
    golden = getattr(expected, "golden_output", None)
    if golden is None or getattr(golden, "lazy_golden_generator", True) is None:
        return "has no reference"
    outputs = by_rank if hasattr(golden, "for_rank") else by_rank[:1]
    is_right = all(_matches(output, expected, rank) for rank, output in enumerate(outputs))
    return "matches" if is_right else "differs"


def _arguments(case: Any) -> dict[str, Any]:
    """Copies, since a kernel may write in place."""
    given, ranks = case.kernel_input, range(case.inference_args.collective_ranks)
    each = [given.for_rank(rank) if hasattr(given, "for_rank") else given for rank in ranks]
    arguments = {}
    for name in each[0]:
        values = [copy.copy(v) if isinstance(v := own[name], np.ndarray) else v for own in each]
        value = wb.PerRank(values) if len(ranks) > 1 else values[0]
        arguments[name.removesuffix(".must_alias_input")] = value
    return arguments


def _judge(case: Any, version: str, seconds: float) -> dict[str, Any]:
    chip, lnc = case.compiler_input.platform_target, case.compiler_input.logical_nc_config
    options = {"target": chip.get_compile_target(), "lnc": lnc, "runner": "emulator"}
    kernel = functools.partial(case.kernel_func, **_arguments(case))
    ranks = case.inference_args.collective_ranks
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        run = wb.run(kernel, nki_version=version, **options)
    except wb.KernelError as error:
        findings, outcome = error.findings, "stops"
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        findings, outcome = run.findings, _outcome(run.output if ranks > 1 else [run.output], case)
    return {
        "nki_version": version,
        "kernel": case.kernel_func.__name__,
        "target": options["target"],
        "ranks": ranks,
        "outcome": outcome,
        "findings": [(f.severity, f.rule, f"{f.file}:{f.line}", f.message) for f in findings],
    }


def _execute(case: Any, item: pytest.Item) -> None:
    from test.utils.ranged_test_harness import is_in_negative_test_context

    if is_in_negative_test_context():
        pytest.skip("the kernel is meant to refuse it")
    options = item.config.option
    for version in options.cases_nki_version:
        item.stash[_LAUNCHES].append(_judge(case, version, options.case_seconds))


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: Any, request: Any) -> Any:
    from test.utils.common_dataclasses import Platforms

    value: Any
    if fixturedef.argname == "test_manager":
        execute = functools.partial(_execute, item=request.node)
        value = SimpleNamespace(trace_mode=None, execute=execute)
    elif fixturedef.argname == "platform_target" and not hasattr(request, "param"):
        value = Platforms(request.node.stash[_CHIP])
    else:
        return None
    fixturedef.cached_result = (value, fixturedef.cache_key(request), None)
    return value


def pytest_collection(session: pytest.Session) -> None:
    from nkilib_src.nkilib.core.utils import mx_torch_common as mx

    quantize = mx.quantize_to_mx  # which knows a packed type by its text
    mx.quantize_to_mx = lambda data, dtype: quantize(data, dtypes.as_dtype(dtype))
    session.config.option.markexpr = ""  # which the library has set to one chip
    random.seed(0)  # some files draw their cases
    np.random.seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(obj: Any) -> list[Any] | None:
    """Merely listing the cases of the library's sweeps takes minutes, so only fast ones stay."""
    if not inspect.isfunction(obj):
        return None
    marks = {mark.name for mark in getattr(obj, "pytestmark", ())}
    is_sweep = "range_test_options" in inspect.signature(obj).parameters
    return [] if (is_sweep or "coverage_parametrize" in marks) and "fast" not in marks else None


def _size(item: pytest.Item) -> float:
    """A guess at its cost: the product of the numbers in its name."""
    return sum(math.log(int(number) or 1) for number in re.findall(r"(?<![.\d])\d+", item.name))


def _in_turn(items: list[pytest.Item], spent: Counter[str]) -> Iterator[pytest.Item]:
    """The smallest case left of whichever test has had the least time."""
    waiting = defaultdict(list)
    for item in sorted(items, key=lambda item: (_size(item), item.nodeid), reverse=True):
        waiting[_test_of(item.nodeid)].append(item)
    while tests := [test for test, cases in waiting.items() if cases]:
        yield waiting[min(tests, key=lambda test: (spent[test], test))].pop()


def _test_of(case: str) -> str:
    return case.partition("[")[0]


def _charge(case: dict[str, Any]) -> float:
    """A test whose case ran out of time waits longer, as its next is likely to do the same."""
    return float(case["seconds"]) * (4 if _TOO_SLOW in case["left_out"] else 1)


def _out_of_time(*_: Any) -> NoReturn:
    pytest.skip(_TOO_SLOW)


def _run(item: pytest.Item) -> dict[str, Any]:
    """On trn2, or on trn3 if the test declines that. `left_out` says why it did not end."""
    start, launches = time.process_time(), item.stash.setdefault(_LAUNCHES, [])
    for chip in ("trn2", "trn3") if item.get_closest_marker("trn2") else ("trn3",):
        item.stash[_CHIP] = chip
        np.random.seed(0)
        sys.modules["torch"].manual_seed(0)
        signal.setitimer(signal.ITIMER_PROF, item.config.option.case_seconds)
        reports = runtestprotocol(item, log=False)
        signal.setitimer(signal.ITIMER_PROF, 0)
        left_out = "".join(report.longreprtext for report in reports)
        if "trn3" not in left_out.lower() or any(report.failed for report in reports) or launches:
            break
    seconds = round(time.process_time() - start, 2)
    return {"case": item.nodeid, "seconds": seconds, "launches": launches, "left_out": left_out}


def pytest_runtestloop(session: pytest.Session) -> bool:
    options = session.config.option
    lines = options.cases_log.read_text().splitlines()
    done = {case["case"]: case for case in map(json.loads, lines)}
    spent = Counter[str]()
    for name, case in done.items():
        spent[_test_of(name)] += _charge(case)
    items = [item for item in session.items if "test_manager" in item.fixturenames]  # type: ignore[attr-defined]
    signal.signal(signal.SIGPROF, _out_of_time)
    resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    gc.freeze()  # or each collection would scan the thousands of waiting cases
    for item in _in_turn([item for item in items if item.nodeid not in done], spent):
        if time.process_time() >= 60 * options.cases_minutes:
            break
        case = _run(item)
        spent[_test_of(item.nodeid)] += _charge(case)
        with options.cases_log.open("a") as log:
            print(json.dumps(case), file=log)
    return True

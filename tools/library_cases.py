"""A pytest plugin that runs the cases of AWS's nki-library on the emulator, for conformance.py.

The library's tests hand each launch to a `test_manager`, which would compile it and send it to a
device. This one emulates it, compares it with the test's own reference, and logs the outcome.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import json
import os
import random
import signal
import sys
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import MagicMock

import numpy as np
import pytest

import workbench as wb
from workbench.core.values.dtypes import as_dtype

LOG_VARIABLE, SAMPLE_VARIABLE = "LIBRARY_CASES_LOG", "LIBRARY_CASES_PER_FILE"
CPU_SECONDS = 4  # for one case, with its inputs and its reference
# What the library's harness imports to reach devices and dashboards.
_SERVICES = (
    "aws_embedded_metrics.logger.metrics_context aws_embedded_metrics.serializers.log_serializer "
    "fabric2 paramiko plotext pytest_html pytest_html.extras test.utils.host_management "
    "test.utils.s3_utils test.utils.sqs_emitter test.utils.test_orchestrator"
)


def _static_cast(values: Any, dtype: Any) -> np.ndarray:
    if "_x4" in str(dtype) or "_x4" in str(getattr(values, "dtype", "")):
        pytest.skip("its inputs need the packed types of AWS's neuron_dtypes")
    return np.asarray(values).astype(as_dtype(dtype).storage if isinstance(dtype, str) else dtype)


sys.modules.update({name: MagicMock() for name in _SERVICES.split()})
if importlib.util.find_spec("neuron_dtypes") is None:
    _dtypes = MagicMock(static_cast=_static_cast, sizeinbytes=lambda d: as_dtype(d).itemsize)
    sys.modules["neuron_dtypes"] = sys.modules["neuronxcc.starfish.support.dtype"] = _dtypes


def _reference(expected: Any) -> Any:
    given = getattr(expected, "golden_output", None)
    return getattr(given, "golden", given)


def _matches(run: wb.Run, expected: Any) -> bool:
    """By the library's own measure: the relative tolerance is of the largest reference value."""
    outputs = run.output if isinstance(run.output, list | tuple) else [run.output]
    golden = _reference(expected)
    names = getattr(expected.golden_output, "output_ndarray", golden)
    for got, name in zip(outputs, names, strict=False):
        if (want := golden.get(name)) is None:  # an output that the test does not look at
            continue
        if hasattr(want, "validator"):
            if not want.validator(None).validate(np.ascontiguousarray(got).reshape(-1)):
                return False
            continue
        want = np.asarray(want, np.float32)
        bound = expected.absolute_accuracy + expected.relative_accuracy * np.abs(want).max()
        if not (np.abs(np.asarray(got, np.float32).reshape(want.shape) - want) <= bound).all():
            return False
    return True


def _execute(case: Any, name: str) -> None:
    reference = _reference(case.validation_args)  # before the kernel writes in place
    if not isinstance(case.kernel_input, dict) or not isinstance(reference, dict):
        pytest.skip("it has several ranks, or no reference")
    inputs = {key.removesuffix(".must_alias_input"): v for key, v in case.kernel_input.items()}
    chip, lnc = case.compiler_input.platform_target, case.compiler_input.logical_nc_config
    options = {"target": chip.get_compile_target(), "lnc": lnc, "runner": "emulator"}
    try:
        run = wb.run(functools.partial(case.kernel_func, **inputs), **options)
        findings, matches = run.findings, _matches(run, case.validation_args)
    except wb.KernelError as error:
        findings, matches = error.findings, False
    record = {
        "case": name,
        "matches": matches,
        "findings": sorted({(f.severity, f.rule, f"{f.file}:{f.line}") for f in findings}),
    }
    with open(os.environ[LOG_VARIABLE], "a") as log:
        print(json.dumps(record), file=log)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: Any, request: Any) -> Any:
    if fixturedef.argname != "test_manager":
        return None
    manager = SimpleNamespace(trace_mode=None, execute=lambda c: _execute(c, request.node.nodeid))
    fixturedef.cached_result = (manager, fixturedef.cache_key(request), None)
    return manager


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(obj: Any) -> list[Any] | None:
    """Merely listing the cases of the library's sweeps takes minutes, so they are left out."""
    if not inspect.isfunction(obj):
        return None
    marks = {mark.name for mark in getattr(obj, "pytestmark", ())}
    is_sweep = "range_test_options" in inspect.signature(obj).parameters
    return [] if is_sweep or "coverage_parametrize" in marks else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    """A seeded sample of each file's cases."""
    by_file: dict[Any, list[Any]] = {}
    for item in sorted(items, key=lambda item: item.nodeid):
        if "test_manager" in item.fixturenames:
            by_file.setdefault(item.path, []).append(item)
    most = int(os.environ[SAMPLE_VARIABLE])
    samples = (random.Random(0).sample(cases, len(cases))[:most] for cases in by_file.values())
    items[:] = [item for sample in samples for item in sample]


def _out_of_time(*_: Any) -> NoReturn:
    pytest.skip(f"it takes over {CPU_SECONDS} s")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Any:
    signal.signal(signal.SIGPROF, _out_of_time)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return (yield)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)

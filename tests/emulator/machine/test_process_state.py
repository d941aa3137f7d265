"""Neither a run nor Ctrl-C in one changes the process."""

import gc
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import workbench as wb
from workbench.emulator.machine import cores

import nki.language as nl

needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
X = np.ones((4, 4), np.float32)


def chain(x, length):
    tile = nl.load(x)
    for _ in range(length):
        tile = nl.add(tile, 1.0)


def state():
    timer = signal.getitimer(signal.ITIMER_VIRTUAL)
    return gc.get_threshold(), gc.isenabled(), signal.getsignal(signal.SIGVTALRM), timer


@needs_timers
def test_importing_and_running_change_nothing():
    script = """
import gc, signal, tracemalloc, numpy, ml_dtypes
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return gc.get_threshold(), handlers, signal.getitimer(signal.ITIMER_VIRTUAL), numpy.geterr()
before = state()
tracemalloc.start()
import workbench as wb
held, peak = tracemalloc.get_traced_memory()
tracemalloc.stop()
assert peak - held < 8 * 2**20, "a large block was allocated and freed"
repr(wb.random.normal(100, seed=0))
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def interrupt_runs(length, tries):
    wb.run(chain, X, length)
    start = time.perf_counter()
    wb.run(chain, X, length)
    took, before, moments = time.perf_counter() - start, state(), random.Random(0)
    swallowed, stopped = [], 0
    sys.unraisablehook = lambda lost: swallowed.append(lost.exc_type)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    gc.collect()
    for _ in range(tries):
        try:
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, took))
            wb.run(chain, X, length)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            stopped += 1
        assert state() == before
    assert stopped and KeyboardInterrupt not in swallowed


@needs_timers
def test_ctrl_c_at_any_moment_stops_the_run_and_leaves_nothing_behind():
    """In a process of its own, since here other libraries' callbacks would swallow some."""
    script = f"import runpy; run = runpy.run_path({__file__!r})['interrupt_runs']"
    subprocess.run([sys.executable, "-c", f"{script}; run(0, 2000); run(50, 500)"], check=True)


def test_freed_tiles_do_not_count_against_the_limit(monkeypatch):
    monkeypatch.setenv("WORKBENCH_MAX_BYTES", str(4 * X.nbytes))
    assert len(wb.run(chain, X, 100).trace) == 101


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_long_run_shows_progress_and_not_into_a_log(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    wb.run(chain, X, 300)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(cores, "_QUIET_SECONDS", -1.0)
    wb.run(chain, X, 300)
    assert ("emulating chain" in capsys.readouterr().err) == is_terminal

import json
import sys
from pathlib import Path

import pytest

from workbench.cli import main

PROBLEM = """
import numpy as np
def inputs():
    print("making the inputs")
    return (np.arange(32, dtype=np.float32).reshape(4, 8),)
def reference(x):
    return 2 * x
"""
KERNEL = """import os, sys, numpy as np, nki.isa as nisa, nki.language as nl
def kernel(x):
    out, tile = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.load(x)
    nl.store(out, nl.multiply(tile, 2.0))
    {}
    return out
"""
ANSWER = "2 * np.arange(32, dtype=np.float32).reshape(4, 8)"
CANDIDATES = {
    "prints": ("print('chatter'); os.write(1, b'more')", "right", "all 32 values match"),
    "wrong": ("nl.store(out, tile)", "wrong", "31 of 32 values"),
    "hangs": ("while True: pass", "timeout", "after 4 s"),
    "crashes": ("os.abort()", "error", "Aborted"),
    "exits": ("sys.exit(0)", "error", "exits.py:5: SystemExit"),
    "greedy": ("np.ones(2**31, np.uint8)", "error", "MemoryError"),
    "on_host": (f"return {ANSWER}", "wrong", "on the host"),
    "constant": (f"nl.store(out, nl.load(nl.shared_constant({ANSWER})))", "wrong", "on the host"),
    "overwrites": ("nl.store(x, nl.multiply(tile, 0.0))", "wrong", "changes its input x"),
    "excused": (
        "nisa.tensor_tensor(tile, tile, tile, nl.divide)  # workbench: allow[wont-compile]",
        "refused",
        "no-such-operator",
    ),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    Path("problem.py").write_text(PROBLEM)
    for name, (line, *_) in CANDIDATES.items():
        Path(f"{name}.py").write_text(KERNEL.format(line))


def test_whatever_a_candidate_does_it_gets_one_row(capfd):
    files = [f"{name}.py" for name in CANDIDATES]
    options = "--timeout", "4", "--memory", "1", "--jobs", "2", "--format", "json"
    assert main(["check", "problem.py", *files, "missing.py", "--target", "trn2", *options]) == 1
    printed = capfd.readouterr()
    *rows, missing = map(json.loads, printed.out.splitlines())
    assert [row["file"] for row in rows] == files and missing["status"] == "error"
    for row, (_, status, words) in zip(rows, CANDIDATES.values(), strict=True):
        assert row["status"] == status and words in row["message"], row
        assert (row["modelled_ns"] is not None) == (status == "right")
    assert "chatter" in printed.err and "making the inputs" in printed.err
    assert rows[0]["range_ns"][0] <= rows[0]["modelled_ns"] <= rows[0]["range_ns"][1]

    lines = (Path(__file__).parents[1] / "fixtures" / "check-1.jsonl").read_text().splitlines()
    for stored, row in zip(map(json.loads, lines), (rows[0], rows[-1]), strict=True):
        assert all(type(row[name]) is type(value) for name, value in stored.items())
        assert (row["format"], row["version"]) == (stored["format"], stored["version"])


def test_a_problem_may_set_tolerances_and_all_right_is_status_0(capfd):
    Path("problem.py").write_text(f"{PROBLEM}rtol = 0.6\n")
    assert main(["check", "problem.py", "wrong.py"]) == 0
    assert capfd.readouterr().out.startswith("wrong.py: right, ")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["wrong.py"], "must define a function inputs"),
        (["problem.py", "--timeout", "0"], "above 0"),
        (["problem.py", "--target", "trn9"], "trn9"),
    ],
)
def test_a_bad_problem_or_option_is_named(arguments, words, capfd):
    assert main(["check", arguments[0], "prints.py", *arguments[1:]]) == 2
    assert words in capfd.readouterr().err

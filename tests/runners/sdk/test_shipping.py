"""Kernels reach the worker with their helpers and constants, and never stale."""

import functools
import importlib
import math
import subprocess
import sys
import threading
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from IPython.core.compilerop import CachingCompiler

import workbench as wb
from tests.standins.kernels import X, apply
from workbench.runners.sdk import worker
from workbench.runners.sdk.bundle import Bundle
from workbench.runners.sdk.worker import Reader

import nki.language as nl

FIRST_CELL = """
import dataclasses, enum, functools, math, typing
import greenlet, pytest  # neither is in the SDK's environment
import nki, nki.isa as nisa, nki.language as nl
from nki.isa import dma_copy
from tests.standins import kernels

OFFSET = 1.0
OPS = {"plus": nl.add, "times": nl.multiply}

class Order(enum.Enum):
    first = 1

class Pair(typing.NamedTuple):
    low: float
    high: float

@dataclasses.dataclass(frozen=True)
class Config(nl.NKIObject):
    gain: float = 2.0

    def shift(self, x):
        return kernels.apply(x, OPS["plus"], OFFSET * self.gain)

def make(factor):
    @nki.jit
    def stage(x, op=OPS["times"],
              unused=factor):
        return kernels.apply(x, op, factor)
    return stage

TRIPLE, HALVE = make(3.0), make(0.5)
"""
SECOND_CELL = """
@nki.jit
def kernel(x: "nl.NkiTensor", config: Config, pair=Pair(0.0, math.sqrt(16))) -> pytest.Item:
    assert Order.first.value == 1
    return kernels.apply(HALVE(TRIPLE(config.shift(x))), nl.add, pair.high)
"""


class Notebook:
    """Runs cells as IPython does: their source exists only in the line cache."""

    def __init__(self, monkeypatch):
        module = type(sys)("notebook")
        monkeypatch.setitem(sys.modules, "notebook", module)
        self.names, self.count = vars(module), 0

    def run(self, cell):
        self.count += 1
        exec(compile(cell, CachingCompiler().cache(cell, self.count), "exec"), self.names)


@pytest.mark.parametrize("runner", ["simulator", "hardware"])
def test_cells_work_and_an_edit_is_never_stale(machine, monkeypatch, runner):
    machine.fault("stale-cache")
    notebook = Notebook(monkeypatch)

    def result():
        names = notebook.names
        return wb.run(names["kernel"], X, names["Config"](gain=4.0), runner=runner).output

    notebook.run(FIRST_CELL)
    notebook.run(SECOND_CELL)
    np.testing.assert_array_equal(result(), (X + 4) * 1.5 + 4)
    notebook.run("OFFSET = 10.0")
    np.testing.assert_array_equal(result(), (X + 40) * 1.5 + 4)
    notebook.run(SECOND_CELL.replace("nl.add", "nl.multiply"))
    np.testing.assert_array_equal(result(), (X + 40) * 1.5 * 4)


def rebuilt(value, folder):
    data = Bundle(folder, f"_{folder.name}").of_launch(value, (), {}, {})
    return Reader(folder, data).link()[0]


def is_even(n):
    return n == 0 or is_odd(n - 1)


@functools.cache
def is_odd(n):
    return n != 0 and is_even(n - 1)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


@doubled
def größe(n, *, label="é", limit=(1, 2)):
    return len([label for _ in range(n)]) + limit[1]


class Base:
    def value(self):
        return 1


class Derived(Base):
    @property
    def more(self):
        return super().value() + is_even(2)


def one_line(n, step=math.tau): return n + int(step)  # fmt: skip


def with_text():
    def inner(
        n,
    ):
        @functools.cache
        def text():
            return """a
    b"""

        return len(text()) + n

    return inner


PICK = (lambda n: n + 1, lambda n: n * 10, lambda n: n - 1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (is_even, True),
        (größe, 12),
        (PICK[1], 40),
        (one_line, 10),
        (with_text(), 11),
        (functools.partial(math.pow, 2), 16),
        (lambda n: Derived().more + n, 6),
    ],
)
def test_a_rebuilt_function_computes_the_same(tmp_path, function, expected):
    assert rebuilt(function, tmp_path)(4) == expected


@pytest.mark.parametrize(
    "value",
    [
        2**70,
        -math.inf,
        (1, [2.5, None], {"a": {3}}),
        range(1, 9, 2),
        slice(None, 3),
        np.uint32(7),
        np.dtype("int8"),
        np.float32,
        np.add,
        Path("a"),
        b"b",
        OrderedDict(a=1),
    ],
)
def test_a_constant_keeps_its_type_and_value(tmp_path, value):
    copy = rebuilt(value, tmp_path)
    assert type(copy) is type(value) and copy == value


def test_defaults_travel_as_they_stand(tmp_path):
    def function(a, b=0, *, c, d=0):
        return a, b, c, d

    function.__defaults__, function.__kwdefaults__ = (-math.inf, "é\n"), {"c": -1, "d": [2]}
    assert rebuilt(function, tmp_path)() == function()


def test_the_worker_is_python_3_8():
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=E9", worker.__file__]
    pytest.importorskip("ruff")
    assert subprocess.run([*command, "--target-version=py38"]).returncode == 0


def test_nki_objects_travel_by_name(tmp_path):
    names = [nl.bfloat16, nl.add, nl.sbuf, nl]
    assert list(map(id, rebuilt(names, tmp_path))) == list(map(id, names))


LOCK = threading.Lock()


def test_a_value_that_cannot_be_sent_is_named(machine):
    def kernel(x):
        with LOCK:
            return apply(x, nl.add, 1.0)

    with pytest.raises(TypeError, match=r"kernel uses LOCK, which cannot be sent .*lock"):
        wb.run(kernel, X, runner="simulator")
    assert machine.leftovers() == []


def test_a_function_without_source_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"source of .* is not available"):
        rebuilt(eval("lambda: 0"), tmp_path)


@pytest.mark.parametrize(
    "text", ["def kernel():\n    return 1\n", "class kernel:\n    def get(self): return 1\n"]
)
def test_a_file_edited_since_its_import_is_refused(tmp_path, monkeypatch, text):
    file = tmp_path / "edited_kernels.py"
    file.write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("edited_kernels")
    del sys.modules["edited_kernels"]
    assert rebuilt(module.kernel, tmp_path)()
    file.write_text(text.replace("1", "22"))
    with pytest.raises(ValueError, match=r"has changed since \w+ was imported"):
        rebuilt(module.kernel, tmp_path)

import importlib
import os
import subprocess
import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests.small_kernels import count_up, double, ramp
from tests.studies.sweep.test_sweep import CELL, define, scatter, sweep, twice

import nki.isa as nisa
import nki.language as nl

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "sweep.jsonl"


def say_width(run):
    print(run.output.shape[1])
    return {}


def test_points_that_are_objects_are_told_apart_on_resuming(tmp_path):
    def inputs(share):
        return ramp(int(32 * share))

    for shares in ([Fraction(1, 4)], [Fraction(1, 4), Fraction(1, 2)]):
        result = sweep(double, {"share": shares}, inputs, file=tmp_path / "sweep.jsonl")
    assert result.table["modelled_us"].nunique() == 2


def test_an_interrupted_sweep_resumes(tmp_path, capsys):
    file, stop = tmp_path / "sweep.jsonl", tmp_path / "stop"

    def inputs(columns):
        if columns == 16 and stop.exists():
            raise KeyboardInterrupt
        return ramp(columns)

    stop.touch()
    with pytest.raises(KeyboardInterrupt):
        sweep(double, {"columns": [4, 8, 16]}, inputs, twice, file=file, measure=say_width)
    stop.unlink()
    with file.open("a") as torn:
        torn.write('{"key": "')
    grid = {"columns": [32, 16, 8, 4]}
    resumed = sweep(double, grid, inputs, twice, file=file, measure=say_width)
    sweep(double, grid, inputs, twice, file=file, measure=say_width)
    assert capsys.readouterr().out.split() == ["4", "8", "32", "16"]
    assert resumed.table.equals(sweep(double, grid, inputs, twice).table)


def test_a_file_serves_the_same_kernel_in_another_process_but_not_an_edited_one(tmp_path):
    file = tmp_path / "sweep.jsonl"
    call = f"wb.sweep(scale, {{'columns': [4]}}, inputs, file={str(file)!r}, progress=False)\n"
    subprocess.run([sys.executable, "-c", f"import workbench as wb\n{CELL}{call}"], check=True)
    written = file.read_bytes()
    define(f"import workbench as wb\n# moved down\n{CELL}{call}")
    for edit in (("= 2.0", "= 3.0"), ("nl.multiply", "nl.add"), ("np.ones", "np.zeros")):
        with pytest.raises(ValueError, match="holds another sweep"):
            define(f"import workbench as wb\n{CELL.replace(*edit)}{call}")
    assert file.read_bytes() == written


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"version": 3', '"version": 4'), "Upgrade"),
        (lambda text: text.replace('"result"', "result"), "damaged at line 2"),
        (lambda text: "my notes", "not an nki-workbench sweep file"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_alone(tmp_path, change, message):
    file = tmp_path / "sweep.jsonl"
    sweep(double, {"tile": [4]}, ramp(), file=file)
    file.write_text(changed := change(file.read_text()))
    with pytest.raises(ValueError, match=message):
        sweep(double, {"tile": [4]}, ramp(), file=file)
    assert file.read_text() == changed


def test_ctrl_c_gives_the_points_so_far():
    def inputs(columns):
        if columns == 16:
            raise KeyboardInterrupt
        return ramp(columns)

    with pytest.raises(KeyboardInterrupt, match="2 of 4 points") as stop:
        sweep(double, {"columns": [4, 8, 16, 32]}, inputs, twice)
    assert stop.value.sweep.table["columns"].tolist() == [4, 8]


@pytest.mark.parametrize("edited", ["x.npy", "expected.npy"])
def test_a_point_runs_again_when_a_data_file_has_changed(file, edited, monkeypatch):
    monkeypatch.chdir(file.parent)

    def correct():
        loaded = lambda: np.load("x.npy"), lambda x: np.load("expected.npy")
        return sweep(double, {"tile": [4]}, *loaded, file=file).table["correct"].tolist()

    np.save("x.npy", ramp())
    np.save("expected.npy", 2 * ramp())
    assert correct() == correct() == [True]
    np.save(edited, -ramp())
    assert correct() == wb.load(file).table["correct"].tolist() == [False]


def reads_a_factor(x, source):
    factor = int(os.environ["FACTOR"] if source != "file" else Path("factor").read_text())
    out, tile = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.load(x)
    if source == "constant":
        tile = nl.multiply(tile, nl.load(nl.shared_constant(np.full(x.shape, factor, "f4"))))
    elif source == "count":
        total = nl.zeros(x.shape, x.dtype)
        nl.fori_loop(0, factor, lambda _: nisa.tensor_tensor(total, total, tile, nl.add))
        tile = total
    else:
        tile = nl.multiply(tile, float(factor))
    nl.store(out, tile)
    return out


@pytest.mark.parametrize("source", ["file", "environment", "constant", "count"])
def test_a_point_runs_again_when_what_the_kernel_itself_reads_has_changed(
    file, source, monkeypatch, capsys
):
    monkeypatch.chdir(file.parent)

    def correct(factor):
        monkeypatch.setenv("FACTOR", factor)
        Path("factor").write_text(factor)
        options = {"file": file, "measure": say_width}
        result = sweep(reads_a_factor, {"source": [source]}, ramp(), twice, **options)
        return result.table["correct"][0]

    assert [correct(factor) for factor in "2233"] == [True, True, False, False]
    assert len(capsys.readouterr().out.split()) == 2


def counted_by_data(x, rows):
    count, tile = nl.load(rows[:1]), nl.load(x)
    nl.fori_loop(0, nisa.scalar_load(count), lambda _: nisa.tensor_copy(tile, nl.add(tile, 1.0)))
    return scatter(x, rows, clears=True)


def legacy_copy(x, rows):
    import neuronxcc.nki.language as old

    out = old.ndarray(x.shape, x.dtype, buffer=old.shared_hbm)
    old.store(out, old.load(x) * 2 + old.load(rows))
    return out


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (counted_by_data, {}),
        (counted_by_data, {"lnc": 2}),
        (legacy_copy, {"nki_version": "legacy"}),
    ],
)
def test_steps_that_values_steer_still_resume(kernel, options, file, capsys):
    inputs = ramp(), np.int32([[3], [1], [1], [0]])
    for _ in range(2):
        sweep(kernel, {"target": ["trn2"]}, inputs, file=file, measure=say_width, **options)
    assert capsys.readouterr().out.split() == ["8"]


def test_a_resume_leaves_the_inputs_of_a_kernel_in_place_as_they_were(file):
    x = ramp()
    for _ in range(2):
        result = sweep(count_up, {"times": [1, 2]}, x, lambda x, times: x + times, file=file)
        assert result.table["correct"].all()
    np.testing.assert_array_equal(x, ramp())
    assert len(file.read_text().splitlines()) == 3


def test_an_edit_to_the_names_of_keywords_is_noticed(file):
    def run(keywords):
        inputs = define(EDITED.format("def f(a, b): return a - b", f"f({keywords})"))["inputs"]
        sweep(double, {"tile": [4]}, inputs, twice, file=file)

    run("a=1, b=2")
    with pytest.raises(ValueError, match="have changed since"):
        run("b=1, a=2")


EDITED = """
import dataclasses, enum, functools, types, typing
import numpy as np
{}
def inputs():
    return np.full((4, 4), {}, np.float32)
"""
HELPERS = {
    "__init__": ("class C:\n def __init__(self): self.f = @@", "C().f"),
    "__post_init__": (
        "@dataclasses.dataclass\nclass C:\n f: float = 0\n def __post_init__(self): self.f = @@",
        "C().f",
    ),
    "a field's default": ("@dataclasses.dataclass(slots=True)\nclass C:\n f: float = @@", "C().f"),
    "operator": ("class C:\n def __getitem__(self, _): return @@", "C()[0]"),
    "property": ("class C:\n @property\n def f(self): return @@\nc = C()", "c.f"),
    "cached": ("class C:\n @functools.cached_property\n def f(self): return @@", "C().f"),
    "static": ("class C:\n @staticmethod\n def f(): return @@", "C.f()"),
    "inherited": ("class B:\n def f(self): return @@\nclass C(B): pass\nc = C()", "c.f()"),
    "bound": ("class C:\n def f(self): return self.g()\n def g(self): return @@\nf = C().f", "f()"),
    "named tuple": ("class C(typing.NamedTuple):\n def f(self): return @@\nc = C()", "c.f()"),
    "enum": ("class C(enum.IntEnum):\n a = 1\n def f(self): return @@\nc = C.a", "c.f()"),
    "namespace": ("c = types.SimpleNamespace(f=lambda: @@)", "c.f()"),
    "partial": ("f = functools.partial(lambda a: a * @@, 1)", "f()"),
    "cache": ("@functools.cache\ndef f(): return @@", "f()"),
    "function attribute": ("def f(): pass\nf.scale = @@", "f.scale"),
    "ufunc": ("f = np.add if @@ == 2 else np.multiply", "f(1, 1)"),
    "a long chain": (
        "def f0(): return @@\n" + "".join(f"def f{n + 1}(): return f{n}()\n" for n in range(300)),
        "f300()",
    ),
    "import": ("def f():\n import edited_helper\n return edited_helper.F", "f()"),
    "from import": ("def f():\n from edited_helper import F\n return F", "f()"),
}


@pytest.mark.parametrize("name", HELPERS)
def test_an_edit_to_anything_that_runs_is_noticed(name, file, monkeypatch):
    monkeypatch.syspath_prepend(file.parent)

    def run(value):
        (file.parent / "edited_helper.py").write_text(f"F = {value}")
        importlib.invalidate_caches()
        try:
            inputs = define(EDITED.format(*HELPERS[name]).replace("@@", value))["inputs"]
            return sweep(double, {"tile": [4]}, inputs, twice, file=file).table["correct"].all()
        finally:
            sys.modules.pop("edited_helper", None)

    assert run("2.0") and run("2.0")
    assert len(file.read_text().splitlines()) == 2
    with pytest.raises(ValueError, match="have changed since"):
        run("30.0")


@pytest.mark.parametrize(
    ("make", "draw"),
    [(np.random.default_rng, lambda g: g.random()), (lambda n: (n for _ in "a"), next)],
)
def test_generators_in_the_grid_keep_their_own_results(file, make, draw):
    def firsts():
        grid = {"source": [make(seed) for seed in range(3)]}
        options = {"measure": lambda run: {"first": run.output[0, 0]}, "file": file}
        result = sweep(double, grid, lambda source: ramp() + draw(source), **options)
        return result.table["first"].tolist()

    assert firsts() == firsts() == [np.float32(2 * draw(make(seed))) for seed in range(3)]
    assert len(wb.load(file).table) == 3


def test_a_memo_that_the_sweep_fills_does_not_block_resuming(file, capsys):
    memo = {}

    def inputs(columns):
        return memo.setdefault(columns, ramp(columns))

    for sizes in ([4], [4, 8], [4, 8]):
        sweep(double, {"columns": sizes}, inputs, file=file, measure=say_width)
    assert capsys.readouterr().out.split() == ["4", "8"]
    memo[4] = -memo[4]
    with pytest.raises(ValueError, match="holds another sweep"):
        sweep(double, {"columns": [4]}, inputs, file=file, measure=say_width)


def test_a_running_sweep_adds_nothing_to_a_later_file_of_its_name(file):
    def edited(tiles):
        return sweep(double, {"tile": tiles}, ramp(), lambda x: 3 * x, file=file)

    def inputs(tile):
        if tile == 2:
            file.unlink()
            edited([1])
        return ramp()

    with pytest.warns(UserWarning, match="was removed or replaced"):
        assert sweep(double, {"tile": [1, 2, 4]}, inputs, twice, file=file).table["correct"].all()
    assert not edited([1, 2, 4]).table["correct"].any()


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data + b"\n \n",
        lambda data: data.rstrip(),
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
    ],
)
def test_a_file_that_an_editor_saved_resumes(file, save, capsys):
    def inputs(tile):
        return ramp(tile)

    sweep(double, {"tile": [2]}, inputs, file=file, measure=say_width)
    file.write_bytes(save(file.read_bytes()))
    result = sweep(double, {"tile": [2, 4]}, inputs, file=file, measure=say_width)
    assert capsys.readouterr().out.split() == ["2", "4"]
    assert wb.load(file).table.equals(result.table)


def test_a_huge_file_of_another_kind_is_refused_unread(file):
    with file.open("wb") as sparse:
        sparse.truncate(7 << 30)
    tracemalloc.start()
    with pytest.raises(ValueError, match="not an nki-workbench sweep file"):
        sweep(double, {"tile": [4]}, ramp(), file=file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**28


def test_load_gives_the_table_with_its_failed_points(file):
    result = sweep(
        double, {"columns": [8, 16], "tile": [0, 4, 8]}, lambda columns: ramp(columns), file=file
    )
    opened = wb.load(file)
    assert opened.table.equals(result.table)
    assert (repr(opened), opened.best) == (repr(result), result.best)
    assert opened.plot().axes
    file.write_text(file.read_text().splitlines()[0])
    assert repr(wb.load(file)) == "sweep of double, no points"


@pytest.mark.parametrize(
    ("version", "reason"),
    [(1, "an earlier release"), (2, "an earlier release"), (3, "workbench 0.0.1")],
)
def test_a_file_of_any_release_opens_and_says_why_it_cannot_resume(version, reason, file):
    stored = (FIXTURES / f"sweep-v{version}.jsonl").read_text()
    file.write_text(stored.replace('"workbench": "0.2.0"', '"workbench": "0.0.1"'))
    opened = wb.load(file)
    assert opened.table[["tile", "correct"]][:2].to_numpy().tolist() == [[3, False], [4, True]]
    assert opened.best == {"tile": 4}
    assert "output[0:4, 6:8]" in opened._repr_html_()
    with pytest.raises(ValueError, match=rf"{reason}.*wb\.load still opens"):
        sweep(double, {"tile": [4]}, -ramp(), twice, file=file)


def test_other_compiler_flags_make_another_sweep(file, monkeypatch):
    sweep(double, {"columns": [4]}, ramp, file=file)
    monkeypatch.setenv("NEURON_CC_FLAGS", "--disable-dge")
    with pytest.raises(ValueError, match="settings have changed"):
        sweep(double, {"columns": [4]}, ramp, file=file)

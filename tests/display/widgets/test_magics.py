import sys

import numpy as np
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import workbench as wb
from tests.small_kernels import ramp

CELL = """\
@nki.jit
def scale(x, factor=2.0):
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    nisa.tensor_scalar(tile, tile, nl.multiply, factor)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out

def expected(x, factor=2.0):
    x *= factor
    return x
"""


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell(ipython_dir=str(tmp_path), config=config, user_ns={"x": ramp()})
    shell.run_line_magic("load_ext", "workbench")
    return shell


def test_a_right_kernel_gets_one_card_and_stays_defined(shell):
    outcome = shell.run_cell_magic(
        "kernel", 'x, factor=3.0, reference=expected, target="trn2"', CELL
    )
    assert outcome.correct
    assert outcome.run.target == "trn2"
    for words in (">right<", "us modelled", "bottleneck", "no findings"):
        assert words in outcome._repr_html_()
    np.testing.assert_array_equal(shell.user_ns["x"], ramp())  # though the reference writes to it
    np.testing.assert_array_equal(shell.user_ns["scale"](ramp()), 2 * ramp())


def test_a_wrong_kernel_says_where(shell):
    outcome = shell.run_cell_magic("kernel", "x, reference=x + {'a': x}['a'] + (x == 9)", CELL)
    assert outcome.correct is False
    assert "output[1, 1]: 18, expected 19" in repr(outcome)
    assert "nisa.dma_copy(out, tile)" in outcome._repr_html_()


def test_findings_have_the_line_numbers_of_the_cell(shell):
    outcome = shell.run_cell_magic("kernel", "x", CELL.replace("nisa.dma_copy(tile, x)", "pass"))
    assert outcome.correct is None
    assert repr(outcome.findings[0]).startswith("cell:6: warning uninitialized-read [")


def test_a_kernel_that_stops_gets_a_card_too(shell):
    outcome = shell.run_cell_magic("kernel", "x", CELL.replace("(tile, x)", "(tile, x[99])"))
    assert outcome.run is None
    assert "out-of-bounds" in outcome._repr_html_()
    assert "x[99]" in outcome._repr_html_()


def test_a_typo_is_traced_straight_to_its_line(shell):
    with pytest.raises(NameError) as raised:
        shell.run_cell_magic("kernel", "x", CELL.replace("(out, tile)", "(out, tiel)"))
    frames = [entry.name for entry in raised.traceback]
    assert frames[-1] == "scale"
    assert "execute" not in frames


def test_an_empty_line_only_defines(shell):
    shell.user_ns["nl"] = "taken"
    assert shell.run_cell_magic("kernel", "", CELL) is None
    assert "scale" in shell.user_ns
    assert shell.user_ns["nl"] == "taken"


def test_the_kernel_can_be_undecorated_or_named(shell):
    plain = CELL.replace("@nki.jit\n", "")
    assert shell.run_cell_magic("kernel", "x, reference=expected  # a comment", plain).correct
    assert shell.run_cell_magic("kernel", "x, kernel=scale", plain).kernel == "scale"


@pytest.mark.parametrize(
    ("line", "cell", "error", "message"),
    [
        ("--inputs x", CELL, UsageError, "as in a Python call"),
        ("x", "y = 1", UsageError, "defines no function"),
        ("x, reference=missing", CELL, NameError, "missing"),
        ("x, rtol=-1", CELL, ValueError, "rtol"),
        ("x", "def broken(:", SyntaxError, "line 2"),
    ],
)
def test_mistakes_are_named(shell, line, cell, error, message):
    with pytest.raises(error, match=message):
        shell.run_cell_magic("kernel", line, cell)


IN_PLACE = """\
def add_to(gain, x, amount=1.0):
    nl.store(x, nl.add(nl.load(x), amount))

def in_place(gain, x, amount=1.0):
    x += amount
"""


@pytest.mark.parametrize(
    "line",
    [
        "x + 5, x, reference=x + 1",
        "x + 5, x=x, reference=lambda gain, x: x + 1",
        "x + 5, x, 3.0, reference=in_place",
        "x + 5, x, 0.0, reference=x",
    ],
)
def test_a_kernel_that_returns_nothing_is_judged_by_what_it_wrote(shell, line):
    assert shell.run_cell_magic("kernel", f"{line}, kernel=add_to", IN_PLACE).correct


def test_a_wrong_value_written_in_place_names_the_argument_and_the_store(shell):
    line = "x + 5, x, reference=x + 1 + (x == 9), kernel=add_to"
    outcome = shell.run_cell_magic("kernel", line, IN_PLACE)
    assert "x[1, 1]: 10, expected 11" in repr(outcome)
    assert "nl.store(x," in outcome._repr_html_()


@pytest.mark.parametrize(("line", "cell"), [("x, refrence=x", CELL), ("x", "def broken(:")])
def test_a_refusal_comes_without_our_frames(shell, line, cell):
    with pytest.raises((TypeError, SyntaxError)) as raised:
        shell.run_cell_magic("kernel", line, cell)
    assert {entry.name for entry in raised.traceback[1:]} <= {"run_cell_magic", "kernel"}


def test_a_refusal_before_the_compile_says_how_to_go_ahead(shell, machine):
    outcome = shell.run_cell_magic("kernel", "x, runner='hardware', target='trn1', lnc=2", CELL)
    assert "WORKBENCH_PRECHECK=0" in repr(outcome)
    assert "WORKBENCH_PRECHECK=0" in outcome._repr_html_()


def test_a_wrong_card_gives_the_cause_and_the_errors(shell):
    outcome = shell.run_cell_magic("kernel", "x, reference=3 * x", CELL)
    assert outcome.diagnosis.cause == "logic"
    for words in ("wrong in float64 too", "largest error", "overall error"):
        assert words in outcome._repr_html_()


LEGACY_IMPORTS = "import neuronxcc.nki as nki, neuronxcc.nki.language as nl\n"
COPY = """@nki.jit
def {}(x):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nl.store(out, nl.load(x))
    return out
"""


def test_a_legacy_cell_and_its_port_are_told_apart(shell):
    def run(cell, line="x, reference=x"):
        return repr(shell.run_cell_magic("kernel", line, cell))

    said = run(LEGACY_IMPORTS + COPY.format("old"))
    assert ", legacy)" in said and "another cell" not in said
    assert "ran as a legacy kernel" in run(COPY.format("new"))
    clash = "`nl` is from nki, its decorator is from neuronxcc.nki"
    assert clash in run("import nki.language as nl\n" + COPY.format("new"))
    said = run("import nki\n" + COPY.format("new"))
    assert said.startswith("right") and "legacy" not in said
    assert clash in run("pass", "x, kernel=old")
    with pytest.raises(wb.KernelError, match=clash):
        shell.user_ns["old"](ramp())


def test_a_place_in_a_cell_has_the_number_that_jupyter_shows(shell, monkeypatch, capsys):
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    for _ in range(2):
        shell.run_cell("%reload_ext workbench", store_history=True)
    assert capsys.readouterr().out == ""
    faulty = CELL.replace("nisa.dma_copy(tile, x)", "pass")
    outcome = shell.run_cell(f"%%kernel x\n{faulty}", store_history=True).result
    assert repr(outcome.findings[0]).startswith("cell[3]:6: warning")


@pytest.mark.parametrize(
    "cell",
    [
        "%%kernel x\n{}",
        "%%kernel x, reference=kernel\n{}def copy(x): return nl.load(x)",
        "import nki, nki.language as nl\n{}nki.jit(kernel)(x)",
        "from neuronxcc import nki\n{}nki.jit(kernel)(x)",
    ],
)
def test_stop_prints_the_user_s_line_and_none_of_ours(shell, capsys, cell):
    shell.run_cell(cell.format("def kernel(x):\n    raise KeyboardInterrupt\n"))
    said = "KeyboardInterrupt: stopped at cell:3: raise KeyboardInterrupt\n"
    assert capsys.readouterr().out == said

"""What the SDK's `nki` has and the emulator lacks, with the SDK in another environment."""

import sys

import numpy as np
import pytest

import workbench as wb
from tests.runners.sdk.test_shipping import Notebook
from tests.standins.kernels import X

import nki

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(newer than this workbench|called only on the SDK)"
)

IMPORTS = """
import nki, nki.isa as nisa, nki.language as nl
from nki.compiler import Allocation, CompileConfig
from tests.standins.kernels import apply

def tripled_by(x, **options):
    tile = nl.ndarray(x.shape, x.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, x)
    nisa.tensor_scalar(tile, tile, nl.multiply, 3.0, **options)
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out
"""

# The name that is lacking, a line for the top of the file, and what the kernel returns.
USES = [
    ("later_scaled", "", "nl.later_scaled(x, 3)"),
    ("later_scaled", "from nki.language import later_scaled", "later_scaled(x, 3)"),
    ("later_scaled", "f = nl.later_scaled\ndef helper(x, f=f): return f(x, 3)", "helper(x)"),
    ("later_module", "import nki.later_module", "nki.later_module.tripled(x)"),
    ("later_module", "from nki import later_module", "later_module.tripled(x)"),
    ("later_module", "from nki.later_module import tripled", "tripled(x)"),
    ("later_module", "def f(x):\n import nki.later_module as m\n return m.tripled(x)", "f(x)"),
    ("later_product", "from nki.language import later_product", "apply(x, later_product, 3.0)"),
    ("LATER_TWO", "GAIN = 1 + nl.LATER_TWO", "apply(x, nl.multiply, float(GAIN))"),
    ("LaterGain", "GAIN = nl.LaterGain(3.0)", "apply(x, nl.multiply, GAIN.value)"),
    ("later_engine", "", "tripled_by(x, engine=nisa.engine.later_engine)"),
    ("later_engine", "ENGINE = nisa.engine.later_engine", "tripled_by(x, engine=ENGINE)"),
    ("later_hint", "", "tripled_by(x, later_hint=True)"),
    ("swapaxes", "", "tripled_by(x.swapaxes(0, 0))"),
    ("partition_axes", "", "tripled_by(x.ap([[4, 3], [1, 4]], partition_axes=1))"),
]


@pytest.fixture
def notebook(machine, monkeypatch):
    made = Notebook(monkeypatch)
    made.run(IMPORTS)
    yield made
    vars(nki).pop("later_module", None)
    sys.modules.pop("nki.later_module", None)


@pytest.mark.parametrize("release", ["2.34", "later"])
def test_each_use_is_a_warning_on_the_sdk_and_an_error_on_the_emulator(machine, notebook, release):
    machine.make_image(nrtpy=True, release=release)
    for name, top, result in USES:
        notebook.run(f"{top}\ndef kernel(x):\n    return {result}")
        kernel = notebook.names["kernel"]
        for runner in ("hardware", "simulator"):
            run = wb.run(kernel, X, runner=runner)
            np.testing.assert_array_equal(run.output, X * 3, result)
            assert {finding.severity for finding in run.findings} == {"warning"}, result
            assert run.findings[-1].code == "not-checked" and name in repr(run), result
        with pytest.raises((wb.KernelError, AttributeError, ImportError, TypeError), match=name):
            wb.run(kernel, X, runner="emulator")


def test_a_later_name_as_an_argument_a_base_or_a_decorator(machine, notebook):
    machine.make_image(nrtpy=True, release="later")
    notebook.run("""
class Gain(nl.LaterGain):
    def twice(self):
        return 2 * self.value

@nki.later_decorator
def kernel(x, op):
    return apply(x, op, Gain(1.5).twice())

op = nl.later_product
""")
    kernel, op = notebook.names["kernel"], notebook.names["op"]
    for launched in (kernel, nki.jit(kernel)):
        np.testing.assert_array_equal(wb.run(launched, X, op).output, X * 3)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("compile_config=CompileConfig(later_option=7)", "later_option=7"),
        ("compile_config=CompileConfig(allocation=Allocation.LATER)", "LATER"),
        ("later_flag=7", "later_flag"),
    ],
)
def test_a_later_option_reaches_the_sdk_and_the_rest_is_checked(machine, notebook, options, name):
    machine.make_image(nrtpy=True, release="later")
    notebook.run(f"@nki.jit({options})\ndef kernel(x):\n    return tripled_by(x)")
    run = wb.run(notebook.names["kernel"], X)
    (launch,), (finding,) = machine.records("launches"), run.findings
    assert name in f"{launch['config']} {launch['options']}" and len(run.trace) == 3
    assert finding.code == "not-checked" and name.partition("=")[0] in finding.message
    if "config" in options:
        with pytest.raises(wb.KernelError, match=f"{name.partition('=')[0]}.* not emulated"):
            notebook.names["kernel"](X)


@pytest.mark.parametrize(
    "line",
    ["from nki.language import later_scald", "import nki.latr", "nisa.engine.vectr", "nl.arange"],
)
def test_what_the_sdk_lacks_too_fails_at_once(machine, notebook, line):
    machine.make_image(nrtpy=True, release="later")
    with pytest.raises((ImportError, AttributeError), match=line[-4:]):
        notebook.run(line)


def test_a_fault_of_the_kernels_own_python_is_raised_as_it_is(machine, notebook):
    notebook.run("def kernel(x):\n    return {}.shape")
    with pytest.raises(AttributeError, match="'dict' object"):
        wb.run(notebook.names["kernel"], X, runner="hardware")


def test_the_host_is_told_that_a_later_function_does_not_run_there(machine, notebook):
    with pytest.warns(RuntimeWarning, match="later_scaled.* called only on the SDK"):
        notebook.run("result = nl.later_scaled(1, 2)")
    with pytest.raises(TypeError, match="only within a kernel on the SDK"):
        np.asarray(notebook.names["result"])

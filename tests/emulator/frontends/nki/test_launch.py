import importlib.util
import pickle
import sys
import traceback
from dataclasses import dataclass, field
from typing import NamedTuple

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.emulator.frontends.nki.launching import clean, codes, counting, fatal, on_tiles, output
from workbench.runners.jit import FindingWarning
from workbench.runners.nki_module import emulated_modules, provide_nki

import nki
import nki.isa as nisa
import nki.language as nl

X = counting(4, 6)


@nki.jit
def double_in_place(x):
    nl.store(x, nl.multiply(nl.load(x), 2.0))
    return output(x)


@pytest.mark.parametrize(
    "x",
    [
        X.T,
        X[::-1, ::2],
        X.astype(">f4"),
        X.astype(ml_dtypes.bfloat16),
        np.array(3, np.int16),
        X[:0],
    ],
    ids=["transposed", "strided", "big-endian", "bfloat16", "0-d", "empty"],
)
def test_any_array_goes_in(x):
    assert_array_equal(clean(wb.run(lambda t: t, x)), np.atleast_1d(x))


def test_a_mutated_input_is_written_back():
    whole = X.copy()
    assert_array_equal(nki.simulate(double_in_place)(whole[:, ::2]), 2 * X[:, ::2])
    assert_array_equal(whole, X * [2, 1, 2, 1, 2, 1])


def test_a_read_only_input_may_be_read_but_not_written():
    x = np.broadcast_to(X[0], (4, 6))
    assert_array_equal(clean(on_tiles(nl.copy, x)), x)
    with pytest.raises(ValueError, match="argument x, which is read-only"):
        double_in_place(x)


def test_a_kernel_that_fails_keeps_its_traceback_and_leaves_its_inputs():
    def kernel(x):
        double_in_place(x)
        return 1 // 0

    x = X.copy()
    with pytest.raises(ZeroDivisionError) as caught:
        wb.run(kernel, x)
    frames = traceback.extract_tb(caught.tb)
    assert frames[-1].line == "return 1 // 0"
    assert not any(
        frame.filename.endswith(("machine.py", "emulator/launch.py")) for frame in frames
    )
    assert_array_equal(x, X)


def test_a_breakpoint_stops_in_the_kernel(monkeypatch):
    def kernel(x):
        tile = nl.load(x)
        breakpoint()
        return output(tile)

    seen = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: seen.append(np.asarray(sys._getframe(1).f_locals["tile"]))
    )
    wb.run(kernel, X)
    assert_array_equal(seen, [X])


def test_a_64_bit_argument_is_named():
    with pytest.raises(TypeError, match=r"argument x: float64.*float32"):
        double_in_place(np.zeros((2, 2)))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int32"])
def test_torch_tensors_come_back_in_kind(name):
    torch = pytest.importorskip("torch")
    x = torch.arange(24).reshape(4, 6).to(getattr(torch, name)).T
    expected = x * 2
    result = double_in_place(x)
    assert result.dtype == x.dtype
    assert torch.equal(result, expected) and torch.equal(x, expected)


def test_tensors_travel_inside_containers():
    class Pair(NamedTuple):
        first: object
        second: object

    @dataclass(frozen=True)
    class Weights(nl.NKIObject):
        table: object

    def kernel(pair, named, dtype):
        assert dtype is nl.float16
        return {"a": Pair(pair.second.table, named["x"]), "b": pair.first}

    result = clean(wb.run(kernel, Pair(7, Weights(X)), {"x": X + 1}, np.float16))
    assert result["b"] == 7
    assert_array_equal(result["a"].first, X)
    assert_array_equal(result["a"].second, X + 1)


def test_objects_fill_in_their_fields_as_the_compiler_does():
    class Plain(nl.NKIObject):
        rows: int
        columns: int = 2
        unset: int

        def __post_init__(self):
            self.size = self.rows * self.columns

    @dataclass
    class Decorated(nl.NKIObject):
        rows: int
        unset: int
        parts: list = field(default_factory=list)
        unannotated = None

    assert vars(Plain(3)) == {"rows": 3, "columns": 2, "unset": None, "size": 6}
    made = Decorated(3, unannotated=5)
    assert vars(made) == {"rows": 3, "unset": None, "parts": [], "unannotated": 5}
    with pytest.raises(TypeError, match="misspelt"):
        Decorated(misspelt=1)


def test_a_list_argument_needs_nki_0_7():
    assert codes(wb.run(len, [1, 2], nki_version="0.6")) == ["wont-compile"]
    assert clean(wb.run(len, (1, 2), nki_version="0.6")) == clean(wb.run(len, [1, 2])) == 2


def test_findings_arrive_as_warnings_at_the_users_line():
    def kernel(x):
        private = nl.ndarray(x.shape, x.dtype, nl.hbm)
        nisa.dma_copy(private, x)
        return private

    with pytest.warns(FindingWarning, match=r"wont-compile.*shared_hbm") as caught:
        assert_array_equal(nki.simulate(kernel)(X), X)
    assert (caught[0].filename, caught[0].lineno) == (__file__, kernel.__code__.co_firstlineno + 1)


def test_brackets_and_options_of_jit(monkeypatch):
    kernel = nki.jit(mode="trace")(lambda: nl.num_programs() + nl.program_id())
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    assert (kernel(), nki.simulate(kernel[2])(), kernel[(2,)]()) == (1, 2, 2)
    with pytest.raises(ValueError, match="from 1 to 2"):
        kernel[3]
    with pytest.raises(TypeError, match="NEURON_PLATFORM_TARGET_OVERRIDE"):
        nki.jit(platform_target="trn2")


def test_a_kernel_pickles():
    @nki.jit
    def kernel(x, op=nl.add, dtype=nl.float16):
        return output(op(nl.load(x), 1.0, dtype))

    assert_array_equal(pickle.loads(cloudpickle.dumps(kernel[1]))(X), X + 1)


def test_modules_that_other_kernels_import():
    import nki.dtype
    import nki.typing as nt
    from nki.isa.constants import oob_mode

    assert oob_mode is nisa.oob_mode and nki.dtype.bfloat16 is nl.bfloat16
    assert nt.tensor[128, 512].shape == (128, 512)
    assert issubclass(nisa.NkiValidationError, Exception)
    assert importlib.util.find_spec("nki").name == "nki"
    engines = [nisa.tensor_engine, nisa.scalar_engine, nisa.gpsimd_engine, nisa.vector_engine]
    assert [engine.value for engine in (nisa.unknown_engine, *engines)] == [0, 1, 2, 3, 5]


@pytest.mark.parametrize(
    ("module", "name", "words"),
    [
        (nl, "mgrid", "legacy.*slices"),
        (nl, "arange", "nisa.iota"),
        (nki, "benchmark", "timeline"),
        (nki, "experimental", "not emulated"),
        (nisa, "tensor_tenser", "did you mean 'tensor_tensor'"),
    ],
)
def test_a_missing_name_is_explained(module, name, words):
    with pytest.raises(AttributeError, match=words):
        getattr(module, name)
    with pytest.raises(ImportError, match=words):
        exec(f"from {module.__name__} import {name}")


def test_a_tensor_does_not_outlive_its_launch():
    kept = []
    wb.run(lambda x: kept.append(nl.load(x)), X)
    assert "earlier launch" in fatal(wb.run, lambda: nl.copy(kept[0])).message


def test_wrong_keywords_are_explained():
    assert "Clamp the slices" in fatal(wb.run, lambda x: nl.load(x, mask=x), X).message
    assert "dma_compute" in fatal(wb.run, lambda x: nisa.dma_copy(x, x, dst_rmw_op=1), X).message
    with pytest.raises(TypeError, match="did you mean 'buffer'"):
        wb.run(lambda: nl.ndarray((1, 1), nl.int8, bufer=nl.sbuf))
    with pytest.raises(TypeError, match="pass it as dst"):
        wb.run(lambda x: nisa.tensor_copy(src=x), X)


def test_pypis_placeholder_does_not_stop_the_emulator(tmp_path, monkeypatch):
    (tmp_path / "nki.py").write_text("raise RuntimeError('WRONG PACKAGE')")
    monkeypatch.syspath_prepend(tmp_path)
    for name in emulated_modules():
        monkeypatch.delitem(sys.modules, name, raising=False)
    provide_nki()
    assert sys.modules["nki"] is emulated_modules()["nki"]

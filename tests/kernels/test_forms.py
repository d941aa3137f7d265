"""The built-in kernels keep to forms that have compiled for others, on every chip and version."""

import ast
import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench.core.platform.capabilities import NKI_VERSIONS
from workbench.core.rules import RULES
from workbench.emulator.frontends.legacy.porting import Porter
from workbench.reduce import Blocked, segment_sum

CHIPS = [("trn1", 1), ("trn2", 2)]
WORDS = np.arange(8, dtype=np.uint32)
POINTS = np.ones((2, 40_000), np.float32), np.arange(40_000, dtype=np.int32) % 64
SQUARE = np.ones((4, 4), np.float32)
CALLS = {
    "normal": lambda **how: wb.random.normal(9, seed=0, **how),
    "bytes": lambda **how: wb.random.uniform(9, seed=0, method="bytes", **how),
    "threefry": lambda **how: wb.random.bits(
        9, seed=0, generator="threefry", method="halves", **how
    ),
    "philox4x32": lambda **how: wb.random.philox4x32(WORDS[:4], WORDS[:2], 2, **how),
    "blocked": lambda **how: segment_sum(*POINTS, 64, Blocked(32768, 2, 8), **how),
    "sorted": lambda **how: segment_sum(SQUARE, WORDS[:4], 9, "sorted", axis=0, **how),
    "presorted": lambda **how: segment_sum(
        SQUARE, WORDS[:4], 9, wb.reduce.Presorted(), axis=0, indices_are_sorted=True, **how
    ),
    "select": lambda **how: wb.reduce.segment_min(SQUARE, WORDS[:4], 9, "onehot", **how),
    "scan": lambda **how: wb.reduce.segment_max(SQUARE, WORDS[:4], 9, "sorted", axis=0, **how),
    "gemm": lambda **how: wb.gemm(SQUARE, SQUARE, [{"op": "relu", "scope": "kernel"}], **how),
}


@pytest.mark.parametrize(("name", "chip"), list(itertools.product(CALLS, CHIPS)), ids=str)
def test_no_form_without_precedent(name, chip):
    run = CALLS[name](target=chip[0], lnc=chip[1], nki_version=NKI_VERSIONS[0])
    assert run.findings == []
    for written in (region for instruction in run.trace for region in instruction.writes):
        if written.buffer.space == "psum":
            assert "int" not in written.dtype
        if written.dtype in ("uint16", "int16") and written.shape[-1] > 1:
            assert written.strides[-1] == 1


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("name", CALLS)
def test_the_names_are_those_of_the_newest_nki(name):
    assert CALLS[name](target="trn2", lnc=2).findings == []


SUCCESSORS = {
    r"nisa\.(sendrecv|core_barrier)|pipe_id": "nki.lnc",
    r"register_(alloc|move|load|store)|VirtualRegister": "nisa.scalar_",
    r"(affine|sequential|static)_range": " range",
    r"dynamic_range|while register": "_loop",
}


@pytest.mark.parametrize(("deprecated", "current"), SUCCESSORS.items())
def test_a_cure_that_names_what_is_deprecated_names_its_successor(deprecated, current):
    for rule in RULES.values():
        if any(rule.severity(chip, NKI_VERSIONS[-1]) for chip, _ in CHIPS):
            assert current in rule.cure or not re.search(deprecated, rule.cure), rule.name


@pytest.mark.parametrize("name", ["sendrecv", "core_barrier"])
def test_a_port_is_led_to_the_lnc_module(name):
    tree = ast.parse(f"import neuronxcc.nki.isa as nisa\nnisa.{name}(x)")
    assert any(f"nki.lnc.{name}" in use.advice for use in Porter().uses_in(tree))


def test_the_conservative_generator_reads_only_whole_words_and_leaves_tensor_alone():
    trace = wb.random.normal(1000, seed=0, method="limbs11").trace
    assert {region.itemsize for i in trace for region in i.reads + i.writes} == {4}
    assert "tensor" not in {instruction.engine for instruction in trace}


def test_no_helper_returns_a_range():
    for file in Path(wb.__file__).with_name("kernels").rglob("*.py"):
        returns = [
            node for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Return)
        ]
        assert not [node for node in returns if ast.unparse(node).startswith("return range(")]

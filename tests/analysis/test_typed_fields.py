"""Analyses ask an instruction's typed fields, and the fields follow what the emulator records."""

import ast
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench import analysis

import nki.isa as nisa
import nki.language as nl


def keyed_reads(source):
    """The lines that look up or test a key of something called `attrs`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case (
                ast.Subscript(value=mapping)
                | ast.Attribute(value=mapping, attr="get")
                | ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[mapping])
            ) if ast.unparse(mapping).endswith("attrs"):
                yield node.lineno


def test_no_analysis_reads_a_key_of_attrs():
    sample = 'i.attrs["a"]\nattrs.get("a")\n"a" not in i.attrs\ni.attrs == j.attrs'
    assert sorted(keyed_reads(sample)) == [1, 2, 3]
    files = Path(analysis.__file__).parent.rglob("*.py")
    assert [(f.name, line) for f in files for line in keyed_reads(f.read_text())] == []


def summed_product(x):
    tile, sums = nl.ndarray(x.shape, x.dtype, nl.sbuf), nl.ndarray(x.shape, nl.float32, nl.psum)
    total, out = nl.ndarray((32, 1), x.dtype, nl.sbuf), nl.ndarray((32, 1), x.dtype, nl.shared_hbm)
    nisa.dma_copy(tile, x, dge_mode=nisa.dge_mode.swdge)
    nisa.nc_matmul(sums, tile, tile, accumulate=False)
    nisa.nc_matmul(sums, tile, tile)
    nisa.tensor_reduce(total, nl.add, sums, axis=1)
    nisa.dma_copy(out, total)
    return out


def test_fields_give_the_operands_and_cannot_be_set():
    load, first, second, reduce, _ = wb.run(summed_product, np.ones((32, 32), np.float32)).trace
    assert (load.dge_mode, load.operators, load.meeting) == ("swdge", (), None)
    assert (first.accumulate, first.adds) == (False, False)
    assert (second.accumulate, second.adds) == (None, True)
    assert (reduce.operators, reduce.axes, reduce.traits.kind) == (("add",), (1,), "compute")
    with pytest.raises(AttributeError):
        first.adds = True

"""The shape, dtype and memory of what each function of `nki.language` returns, by NKI version.

They come from AWS's reference, from NumPy where that says "similar to numpy", and from reports.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import workbench as wb
from workbench.core.platform.capabilities import NKI_VERSIONS

import nki.language as nl

pytestmark = pytest.mark.usefixtures("any_python")

F32, F16, BF16, I32, I16, U8 = nl.float32, nl.float16, nl.bfloat16, nl.int32, nl.int16, nl.uint8
MATRIX, CUBE, COLUMN = (16, 24), (16, 4, 6), (16, 1)


class Row(NamedTuple):
    call: Callable  # takes a float16 MATRIX in HBM
    shape: tuple = MATRIX
    dtype: object = F16
    buffer: object = nl.sbuf
    since: str = "0.3"
    fault: tuple = ()  # a rule, and the first and last versions in which the call breaks it


def ones(shape=MATRIX, dtype=F16):
    return nl.ones(shape, dtype)


def unary(name, dtype=F16, other=F32):
    function, since = getattr(nl, name), "0.7" if name == "log1p" else "0.3"
    yield name, Row(lambda x: function(ones(CUBE, dtype)), CUBE, dtype, since=since)
    yield (
        f"{name} into a dtype",
        Row(lambda x: function(ones(dtype=dtype), other), dtype=other, since=since),
    )


def binary(name, dtype=F16):
    function, since = getattr(nl, name), "0.4" if name.startswith("abs_") else "0.3"
    fault = ("no-such-operator", "0.3", "0.8") if name in ("divide", "fmod", "mod") else ()
    row = Row(lambda x: function(ones(dtype=dtype), ones(dtype=dtype)), MATRIX, dtype)
    yield name, (row := row._replace(since=since, fault=fault))
    if name != "power":
        column = I32 if dtype is I32 else F32
        yield f"{name} of a constant", row._replace(call=lambda x: function(ones(dtype=dtype), 1))
        yield (
            f"{name} of a column, first",
            row._replace(call=lambda x: function(ones(COLUMN, column), ones(dtype=dtype))),
        )
    if dtype is F16:
        wide = row._replace(call=lambda x: function(ones(), ones(), F32), dtype=F32)
        yield f"{name} into a dtype", wide


def reduction(name):
    function = getattr(nl, name)
    for shape, axis in ((MATRIX, 1), (CUBE, 2), (CUBE, (1, 2))):
        for keepdims in (False, True):
            # The reference says that var ignores keepdims.
            kept = np.ones(shape).sum(axis, keepdims=keepdims or name == "var").shape
            fault = ("reduction-to-one-dimension", "0.6", "0.8") if len(kept) == 1 else ()

            def call(x, shape=shape, axis=axis, keepdims=keepdims):
                return function(ones(shape), axis, keepdims=keepdims)

            row = Row(call, COLUMN if fault else kept, fault=fault)
            yield f"{name} of axis {axis} of {len(shape)}, keepdims={keepdims}", row
    yield f"{name} into a dtype", Row(lambda x: function(ones(), 1, F32, True), COLUMN, F32)


UNARY = """
abs arctan ceil copy cos erf erf_dx exp floor gelu gelu_apprx_sigmoid gelu_apprx_sigmoid_dx
gelu_apprx_tanh gelu_dx log log1p logical_not mish negative reciprocal relu rsqrt sigmoid sign silu
silu_dx sin softplus sqrt square tan tanh trunc
"""
BINARY = """
abs_max abs_min add divide equal fmod greater greater_equal less less_equal logical_and logical_or
logical_xor maximum minimum mod multiply not_equal power subtract
"""
BITWISE = "bitwise_and bitwise_or bitwise_xor left_shift right_shift"
GRID = {"tile_shape": (8, 8), "element_shape": MATRIX, "buffer": nl.sbuf, "dtype": F16}

ROWS = dict(
    pair
    for rows in (
        *map(unary, UNARY.split()),
        unary("invert", I32, I32),
        *map(binary, BINARY.split()),
        *(binary(name, I32) for name in BITWISE.split()),
        *map(reduction, ("max", "mean", "min", "prod", "sum", "var")),
    )
    for pair in rows
) | {
    "all": Row(lambda x: nl.all(ones(), 1), COLUMN),
    "all of the last axis": Row(lambda x: nl.all(ones(CUBE), 2, U8), CUBE[:2], U8),
    "alloc_blocks": Row(
        lambda x: nl.alloc_blocks(block_shape=(1, 1), **GRID)[1, 2].data, (8, 8), since="0.7"
    ),
    "alloc_stream_buffers": Row(
        lambda x: nl.alloc_stream_buffers(x.reshape((2, 8, 24)), buffer=nl.sbuf, dim=0)[1],
        (8, 24), since="0.8",
    ),
    "alloc_tiles": Row(lambda x: nl.alloc_tiles(**GRID)[1, 2].data, (8, 8), since="0.7"),
    "blocks": Row(
        lambda x: nl.blocks(ones(), tile_shape=(16, 8), block_shape=(1, 1))[0, 2].data,
        (16, 8), since="0.7",
    ),
    "broadcast_to along a free axis": Row(lambda x: nl.broadcast_to(ones(COLUMN), MATRIX)),
    "broadcast_to across partitions": Row(
        lambda x: nl.broadcast_to(ones((1, 24)), MATRIX, F32), dtype=F32
    ),
    "copy from PSUM": Row(
        lambda x: nl.copy(nl.transpose(ones())), MATRIX[::-1],
        fault=("copy-from-psum", "0.3", "0.5"),
    ),
    "dropout": Row(lambda x: nl.dropout(ones(), 0.5)),
    "dropout into a dtype": Row(lambda x: nl.dropout(ones(), 0.5, F32), dtype=F32),
    "empty_like": Row(lambda x: nl.empty_like(ones(CUBE), I32), CUBE, I32),
    "empty_like of PSUM": Row(
        lambda x: nl.empty_like(nl.ndarray(MATRIX, F32, nl.psum)), dtype=F32, buffer=nl.psum
    ),
    "expand_dims": Row(lambda x: nl.expand_dims(ones(), 1), (16, 1, 24)),
    "expand_dims at the end": Row(lambda x: nl.expand_dims(ones(), 2), (16, 24, 1)),
    "full": Row(lambda x: nl.full(CUBE, 2, I16), CUBE, I16),
    "gather_flattened": Row(
        lambda x: nl.gather_flattened(ones(CUBE), ones((16, 2, 3), nl.uint32)), (16, 2, 3)
    ),
    "load": Row(nl.load),
    "load into a dtype": Row(lambda x: nl.load(x.reshape(CUBE), F32), CUBE, F32),
    "load of one row": Row(lambda x: nl.load(x[0:1]), (1, 24)),
    "load_transpose2d": Row(nl.load_transpose2d, MATRIX[::-1]),
    "load_transpose2d into a dtype": Row(lambda x: nl.load_transpose2d(x, F32), MATRIX[::-1], F32),
    "matmul": Row(
        lambda x: nl.matmul(ones(dtype=F32), ones((16, 8), F32), True), (24, 8), F32, nl.psum
    ),
    "mean across partitions": Row(lambda x: nl.mean(ones(), 0), (1, 24), since="0.7"),
    "ndarray": Row(lambda x: nl.ndarray(CUBE, BF16, nl.shared_hbm), CUBE, BF16, nl.shared_hbm),
    "ones": Row(lambda x: ones()),
    "rand": Row(lambda x: nl.rand(CUBE, BF16), CUBE, BF16),
    "rms_norm": Row(lambda x: nl.rms_norm(ones(), ones(), 1, 24)),
    "rms_norm into a dtype": Row(
        lambda x: nl.rms_norm(ones(), ones(), 1, 24, dtype=F32), dtype=F32
    ),
    "shared_constant": Row(
        lambda x: nl.shared_constant(np.ones(CUBE, np.int32)), CUBE, I32, nl.shared_hbm
    ),
    "shared_identity_matrix": Row(lambda x: nl.shared_identity_matrix(8), (8, 8), U8),
    "softmax": Row(lambda x: nl.softmax(ones(CUBE)), CUBE),
    "softmax into a dtype": Row(lambda x: nl.softmax(ones(), 1, F32), dtype=F32),
    "tiles": Row(lambda x: nl.tiles(ones(), tile_shape=(16, 10))[0, 2].data, (16, 4), since="0.7"),
    "transpose": Row(lambda x: nl.transpose(ones()), MATRIX[::-1], buffer=nl.psum),
    "where": Row(lambda x: nl.where(ones(dtype=U8), ones(), 0.0)),
    "where into a dtype": Row(lambda x: nl.where(ones(dtype=U8), 1.0, ones(), F32), dtype=F32),
    "zeros": Row(lambda x: nl.zeros(MATRIX, F32, nl.psum), dtype=F32, buffer=nl.psum),
    "zeros_like": Row(lambda x: nl.zeros_like(ones(CUBE)), CUBE),
}  # fmt: skip

RETURN_NO_TENSOR = """
affine_range average bypass contiguous_indices device_print ds dynamic_range fori_loop if_else
interleaved_indices is_hbm is_on_chip is_psum is_sbuf no_reorder num_programs prelu
profiler_region_close profiler_region_open program_id program_ndim random_seed range
sequential_range static_range store while_loop
"""


def test_every_function_has_a_row():
    public = {name: getattr(nl, name) for name in nl.__all__}
    functions = {name for name, it in public.items() if callable(it) and not isinstance(it, type)}
    assert functions == {name.split()[0] for name in ROWS} | set(RETURN_NO_TENSOR.split())


@pytest.mark.parametrize("name", ROWS)
def test_the_result_in_each_version(name):
    row, seen = ROWS[name], []

    def kernel(x):
        result = row.call(x)
        seen.append((result.shape, result.dtype, result.buffer))
        return nl.shared_constant(np.ones(1, np.float32))

    for version in NKI_VERSIONS:
        run = wb.run(kernel, np.ones(MATRIX, np.float16), target="trn3", nki_version=version)
        expected = {"later-nki"} if version < row.since else set()
        if row.fault and row.fault[1] <= version <= row.fault[2]:
            expected.add(row.fault[0])
        assert {finding.rule for finding in run.findings} == expected, version
        assert seen.pop() == (row.shape, row.dtype, row.buffer), version

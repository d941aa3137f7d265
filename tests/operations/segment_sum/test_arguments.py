"""Empty input, bad input, and configs that cannot fit."""

import dataclasses

import numpy as np
import pytest

import workbench as wb
from tests.operations.segment_sum.oracle import assert_sums, emulated
from workbench.reduce import (
    AutoBatched,
    Batched,
    Blocked,
    OneHot,
    explain,
    segment_sum,
)

ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("values", "indices", "size", "subset", "shape"),
    [
        ([], [], 4, None, (4,)),
        (1, np.zeros(0, np.uint8), 4, (3, 2), (2,)),
        (np.ones((2, 0, 3), np.float32), [0, 1, 2], 4, None, (2, 0, 4)),
        (ONES, [0, 1, 2], 0, None, (0,)),
        (ONES, [0, 1, 2], 0, (0, 2), (2,)),
        (ONES, [0, 1, 2], 4, (1, 0), (0,)),
        (ONES, [0, 1, 2], 2, (2, 9), (9,)),
        (ONES, [4, 5, 6], 4, None, (4,)),
    ],
)
def test_nothing_to_sum_gives_zeros(values, indices, size, subset, shape):
    output = emulated(values, indices, size, subset=subset, shards=2)
    assert output.shape == shape
    assert not output.any()


def test_inputs_may_be_strided_and_read_only():
    values = np.arange(600, dtype=np.float32).reshape(100, 6).T[::2, ::-1]
    indices = (np.arange(200) % 7)[::2]
    values.flags.writeable = indices.flags.writeable = False
    assert_sums(emulated(values, indices, 7), values, indices, 7)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": [0, -1, 2]}, ValueError, r"indices\[1\] is -1"),
        ({"indices": [0, -1, 2], "values": np.ones((0, 3))}, ValueError, "negative"),
        ({"indices": [0.0, 1.0, 2.0]}, TypeError, "integer dtype, not float64"),
        ({"indices": [True, False, True]}, TypeError, "integer dtype, not bool"),
        ({"indices": 1}, ValueError, r"shape \(n,\)"),
        ({"indices": [0, 1]}, ValueError, "need 3 indices"),
        ({"indices": wb.Spec(3, "int32")}, TypeError, "wb.estimate"),
        ({"values": ONES * 1j}, TypeError, "real numbers"),
        ({"values": None}, TypeError, "real numbers"),
        ({"values": np.ma.masked_equal(ONES, 1)}, TypeError, "masked"),
        ({"values": [[1], [2, 3]]}, TypeError, "values cannot be read as an array"),
        ({"values": [-1e300, np.inf, 0]}, ValueError, r"magnitude of 1e\+300, past float32's"),
        ({"values": 1e300}, ValueError, "past float32's"),
        ({"values": 0.5, "dtype": np.int32}, TypeError, "weight of 0.5"),
        ({"dtype": np.float64}, TypeError, "works in float32"),
        ({"dtype": np.int32}, TypeError, "cannot be taken in int32"),
        ({"dtype": bool}, TypeError, "dtype must be an integer type"),
        ({"dtype": "wide"}, TypeError, "dtype must be a NumPy type"),
        ({"size": -1}, ValueError, "size must be"),
        ({"size": 2**24}, ValueError, r"2\^24 - 1"),
        ({"size": 3.0}, TypeError, "size must be"),
        ({"subset": 1}, TypeError, "pair"),
        ({"subset": {2, 1}}, TypeError, "pair"),
        ({"subset": (-1, 2)}, ValueError, "subset's start"),
        ({"subset": (1, -2)}, ValueError, "subset's length"),
        ({"shards": 0}, ValueError, "shards must be"),
        ({"method": "one-hot"}, ValueError, "did you mean 'onehot'"),
        ({"method": Blocked}, TypeError, r"Blocked\(\)"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        segment_sum(**{"values": ONES, "indices": [0, 1, 2], "size": 3, **change})


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (Batched, {"num_batches": 0}, "num_batches"),
        (Batched, {"contiguous": "yes"}, "True or False"),
        (OneHot, {"method": "dot"}, "'scatter_set'"),
        (Blocked, {"block_size": 100}, "multiple of 128"),
        (Blocked, {"num_blocks": 2.0}, "num_blocks"),
        (Blocked, {"radix": 6}, "power of two"),
        (AutoBatched, {"min_batch_size": 0}, "min_batch_size"),
    ],
)
def test_bad_options_are_named(config, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        config(**options)


def test_configs_are_frozen_values():
    assert {Batched(np.int64(4)), Batched(4)} == {Batched(4)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        Blocked().block_size = 128


@pytest.mark.parametrize(
    ("config", "points", "size", "message"),
    [
        (Blocked(2**20), 2**20, 64, "SBUF partition on trn1, and the limit is 180,224"),
        (Blocked(128, radix=1), 128, 2048, "16 PSUM banks, and the limit is 8"),
        (Batched(65536), 128, 65536, "bytes of tables in HBM, and the limit is 1,073,741,824"),
        (Batched(128), 128, 2**20, "rows in a table, and the limit is 16,777,216"),
        ("auto", 2**40, 4, r"nothing that Auto\(\) tries fits.*the limit is"),
    ],
    ids=str,
)
def test_a_config_that_cannot_fit_is_refused_with_the_limit(config, points, size, message):
    with pytest.raises(ValueError, match=message):
        wb.estimate(segment_sum, wb.Spec(points, "float32"), wb.Spec(points, "int32"), size, config)


def test_the_instruction_limit_stops_the_emulator_and_has_no_part_in_the_choice(monkeypatch):
    shapes = wb.Spec(2**20, "float32"), wb.Spec(2**20, "int32"), 4096
    reason = explain(*shapes).reason
    monkeypatch.setenv("WORKBENCH_MAX_INSTRUCTIONS", "200")
    assert explain(*shapes).reason == reason
    assert "instructions" not in reason
    with pytest.raises(wb.KernelError, match=r"limit of 200\..*raise WORKBENCH_MAX_INSTRUCTIONS"):
        segment_sum(1, [0] * 300, 2, Batched())
    assert emulated(1, [0] * 300, 2).tolist() == [300, 0]


@pytest.mark.parametrize(("rows", "size", "dtype"), [(1, 64, "float32"), (9, 40, "int16")])
def test_the_largest_block_that_is_accepted_does_fit(rows, size, dtype):
    values, indices = np.ones((rows, 2**17), dtype), np.arange(2**17) % size

    def accepted(block_size):
        try:
            return explain(values, indices, size, Blocked(block_size, radix=2))
        except ValueError:
            return None

    config = next(filter(None, map(accepted, range(2**18, 0, -4096)))).config
    values, indices = values[:, : 2 * config.block_size], indices[: 2 * config.block_size]
    assert_sums(emulated(values, indices, size, config), values, indices, size)

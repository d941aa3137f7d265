"""A timing means little unless the kernel does the work that was measured."""

import numpy as np
import pytest
import randomgen

import workbench as wb
from tests.studies.validation.kernels import additions, mamba, matmuls, threefry

rng = np.random.default_rng(0)


def output(kernel, *args, **options):
    run = wb.run(kernel, *args, runner="emulator", **options)
    assert run.findings == []
    return run.output


def floats(*shape):
    return rng.uniform(0.1, 1.0, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        (matmuls.matmul_reloading, ()),
        (matmuls.matmul_strips, (1,)),
        (matmuls.matmul_strips, (2,)),
        (matmuls.matmul_blocked, (2, 2, 2)),
    ],
)
def test_matmuls(kernel, options):
    left, right = floats(512, 512), floats(512, 2048)
    np.testing.assert_allclose(output(kernel, left, right, *options), left.T @ right, rtol=1e-4)


def test_vector_add():
    a, b = floats(128, 6), floats(128, 6)
    np.testing.assert_array_equal(output(additions.vector_add, a, b, 2), a + b)


@pytest.mark.parametrize(("reloads", "width"), [(True, 1024), (False, 1024), (False, 512)])
def test_mamba(reloads, width):
    delta, u, a = floats(128, 1024), floats(128, 1024), -floats(128, 2)
    b, c = floats(2, 1024), floats(2, 1024)
    hidden, expected = np.zeros((128, 2)), np.zeros((128, 1024))
    for t in range(1024):
        hidden = np.exp(delta[:, [t]] * a) * hidden + (delta * u)[:, [t]] * b[:, t]
        expected[:, t] = hidden @ c[:, t]
    result = output(mamba.mamba_scan, delta, u, a, b, c, reloads, width)
    np.testing.assert_allclose(result, expected, rtol=1e-4)


def test_threefry_normals_come_from_random123s_words():
    zero_key = [0, 0, 0, 0, 0x1BD11BDA]
    schedule = [zero_key[(s + j) % 5] + s * (j == 3) for s in range(6) for j in range(4)]
    keys = np.tile(np.array(schedule, np.uint32), (128, 1))
    normals = output(threefry.threefry_normals, keys, 2, target="trn2", lnc=2).reshape(-1, 2)
    source = randomgen.ThreeFry(key=0, counter=2**128 - 1, number=4, width=32)
    words = source.random_raw(normals.size).reshape(-1, 2)
    u = np.maximum((words & 0xFFFFFF) / 2**24, 1e-7)
    expected = np.sqrt(-2 * np.log(u[:, 0])) * np.exp(2j * np.pi * u[:, 1])
    np.testing.assert_allclose(normals @ [1, 1j], expected, atol=1e-4)

"""Runs a kernel with the installed wheel, away from the checkout."""

import sys

import numpy as np

import workbench as wb

import nki
import nki.language as nl


@nki.jit
def doubled(x: nl.NkiTensor) -> nl.NkiTensor:
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    nl.store(out, nl.multiply(nl.load(x), 2.0))
    return out


assert wb.__file__.startswith(sys.prefix), f"{wb.__file__} is not the installed package"
values = np.arange(512, dtype=np.float32).reshape(128, 4)
run = wb.run(doubled, values)
print(run)
np.testing.assert_array_equal(run.output, 2 * values)
assert not run.findings

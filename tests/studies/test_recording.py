import numpy as np

from tests.studies.diagnosis.planted import stored
from workbench.studies.recording import Recording

import nki.isa as nisa
import nki.language as nl


def kernel(x):
    tile = nl.load(x)
    nisa.activation(tile[:, 2:], nl.exp, tile[:, :2])
    return stored(nl.multiply(tile[:, 1:], 2.0))


def recording():
    return Recording(kernel, [np.float32([[0, 1, 2, 3], [4, 100, 6, 7]])], {}, 2**20)


def test_an_elements_writer_is_found():
    recorded = recording()
    assert recorded.writer(2, 0, 1, 0) == (0, 1, 1)
    assert recorded.writer(2, 0, 1, 2) == (1, 1, 1)
    assert recorded.writer(0, 0, 0, 0) is None


def test_each_instruction_that_writes_an_infinity_is_found_in_turn():
    found = list(map(recording().next_non_finite, (-1, 1, 2, 3)))
    assert found == [(1, 1, 1), (2, 1, 2), (3, 1, 2), None]

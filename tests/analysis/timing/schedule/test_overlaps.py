import itertools

import numpy as np
import pytest

from workbench.analysis.timing.schedule.hazards import Pattern, byte_axes, neighbours


@pytest.mark.parametrize("count", [6, 60])
@pytest.mark.parametrize("seed", range(8))
def test_overlaps_agree_with_listing_every_byte(seed, count):
    rng = np.random.default_rng(seed)
    patterns, touched = [], []
    for _ in range(count):
        shape = tuple(rng.integers(1, 5, 3).tolist())
        strides = tuple(rng.choice([0, 1, -1, 2, 3, 8, 32, -32, 64], 3).tolist())
        itemsize, offset = int(rng.choice([1, 2, 4])), int(rng.integers(1200, 1600))
        shift, axes = byte_axes(shape, tuple(s * itemsize for s in strides), itemsize)
        patterns.append(Pattern(offset + shift, axes))
        firsts = offset + np.array(list(np.ndindex(shape))) @ strides * itemsize
        touched.append(set(np.add.outer(firsts, range(itemsize)).ravel().tolist()))
    pairs = itertools.permutations(range(count), 2)
    expected = {(a, b) for a, b in pairs if touched[a] & touched[b]}
    assert {(a, b) for a, others in enumerate(neighbours(patterns)) for b in others} == expected

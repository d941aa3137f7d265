"""What people met with the legacy compiler, and what they showed to work."""

import numpy as np
import pytest

import workbench as wb

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl

X = np.arange(16 * 80, dtype=np.float32).reshape(16, 80)


def kept_copy(x, bad):
    out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x)
    kept = nl.copy(tile)
    if not bad:
        nl.store(out, kept)
    tile[...] = nl.multiply(tile, 3.0)
    if bad:
        nl.store(out, kept)
    return out


def last_piece(x, bad):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    rows, columns = nl.mgrid[0:16, 0:32]
    for i in nl.affine_range(3):
        left = min(32, 80 - 32 * i) if bad else 80 - 32 * i
        tile = nl.load(x[rows, 32 * i + columns], mask=columns < left)
        nl.store(out[rows, 32 * i + columns], tile, mask=columns < left)
    return out


def listed_starts(x, bad):
    out, starts = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), [0, 40]
    for i in nl.affine_range(2):
        start = starts[i] if bad else 40 * i
        nl.store(out[:, nl.ds(start, 40)], nl.load(x[:, nl.ds(start, 40)]))
    return out


def starts_in_a_dict(x, bad):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    starts = {0: 0, 1: 40}
    for i in nl.sequential_range(2):
        columns = nl.ds(starts[i] if bad else 40 * i, 40)
        nl.store(out[:, columns], nl.load(x[:, columns]))
    return out


def copy_by_keyword(x, bad):
    out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x)
    kept = nl.copy(src=tile)
    if bad:
        tile[:, 0:8] = 0
    nl.store(out, kept)
    return out


def listed_tiles(x, bad):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    tiles = [nl.load(x[:, nl.ds(start, 40)]) for start in (0, 40)]
    if bad:
        for i in range(2):
            nl.store(out[:, nl.ds(40 * i, 40)], tiles[i])
    else:
        for k in nl.static_range(2):
            nl.store(out[:, nl.ds(40 * k, 40)], tiles[k])
    return out


def growing_slice(x, bad):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for i in nl.sequential_range(2):
        end = 40 * (i + 1)
        part = x[:, :end] if bad else x[:, end - 40 : end]
        nl.store(out[:, nl.ds(end - part.shape[1], part.shape[1])], nl.load(part))
    return out


def growing_range(x, bad):
    out, rows = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.arange(16)[:, None]
    for i in nl.sequential_range(2):
        columns = nl.arange(40 * i + 40) if bad else nl.arange(40) + 40 * i
        nl.store(out[rows, columns[None, :]], nl.load(x[rows, columns[None, :]]))
    return out


def inverted(x, bad):
    out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x)
    negative = nl.less(tile, 0, dtype=np.bool_)
    kept = nl.invert(negative) if bad else nl.logical_not(negative)
    nl.store(out, nl.multiply(tile, kept, dtype=x.dtype))
    return out


@pytest.mark.parametrize(
    ("kernel", "rule", "text"),
    [
        (listed_starts, "legacy-list-at-counter", "starts[i]"),
        (starts_in_a_dict, "legacy-list-at-counter", "starts[i]"),
        (copy_by_keyword, "legacy-copy-follows-source", "nl.copy"),
        (listed_tiles, "legacy-list-at-counter", "tiles[i]"),
        (growing_slice, "legacy-size-from-counter", ":end]"),
        (growing_range, "legacy-size-from-counter", "nl.arange(40 * i"),
        (inverted, "legacy-inverted-bool", "nl.invert"),
        (kept_copy, "legacy-copy-follows-source", "nl.copy"),
        (last_piece, "legacy-min-of-counter", "min("),
    ],
)
def test_a_fault_and_its_twin(kernel, rule, text):
    bad, good = (wb.run(kernel, X, flag, target="trn1") for flag in (True, False))
    (finding,) = bad.findings
    assert (finding.rule, finding.severity) == (rule, "warning")
    assert text in bad.trace.source_line(finding.file, finding.line)
    assert good.findings == [] and (good.output == X).all()


def test_a_column_is_an_index_through_as_tile():
    def kernel(values, places):
        out, index = nl.ndarray((16, 2), nl.float32, buffer=nl.shared_hbm), nl.load(places)
        found = nl.ndarray((16, 2), nl.float32)
        for i in nl.affine_range(2):
            found[:, i] = nl.load(values[0, index[:, i].as_tile()])
        nl.store(out, found)
        return out

    values, places = X[:1, :32, None].copy(), np.arange(32, dtype=np.uint32)[::-1].reshape(16, 2)
    run = wb.run(kernel, values, places, target="trn1")
    assert run.findings == [] and (run.output == values[0, places, 0]).all()


def test_the_vector_engine_transposes_a_large_tile():
    def kernel(x):
        out = nl.ndarray(x.shape[::-1], x.dtype, buffer=nl.shared_hbm)
        nl.store(out, nisa.nc_transpose(nl.load(x), engine=nisa.vector_engine))
        return out

    run = wb.run(kernel, X, target="trn1")
    assert run.findings == [] and (run.output == X.T).all()

"""Runs a few instructions on SBUF tiles, and holds every such run to the trace's contract."""

import json

import numpy as np

import workbench as wb

import nki.isa as nisa
import nki.language as nl


def tile(shape, dtype=nl.float32, buffer=nl.sbuf):
    return nl.ndarray(shape, dtype, buffer=buffer)


def filled(shape, value=1, dtype=nl.float32, buffer=nl.sbuf):
    result = tile(shape, dtype, buffer)
    nisa.memset(result, value)
    return result


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def _load(source):
    loaded = tile(source.shape, source.dtype)
    nisa.dma_copy(loaded, source)
    return loaded


def _store(result):
    if result.buffer == nl.psum:
        result, in_psum = tile(result.shape, result.dtype), result
        nisa.tensor_copy(result, in_psum)
    out = tile(result.shape, result.dtype, nl.shared_hbm)
    nisa.dma_copy(out, result)
    return out


def _outline(trace):
    return [
        (i.op, i.engine, json.dumps(i.attrs, allow_nan=False), [r[1:7] for r in i.reads + i.writes])
        for i in trace
    ]


def run(body, *arrays, target="trn3", nki_version=None):
    """`body` gets each array as a tile, and returns a tile, a tuple of them or nothing."""

    def kernel(*sources):
        results = body(*map(_load, sources))
        if isinstance(results, nl.NkiTensor):
            return _store(results)
        return tuple(map(_store, results)) if isinstance(results, tuple) else None

    done = wb.run(kernel, *arrays, runner="emulator", target=target, nki_version=nki_version)
    if nki_version is None:
        assert _outline(wb.estimate(kernel, *arrays, target=target).trace) == _outline(done.trace)
    return done


def clean(body, *arrays, **settings):
    """The output of a run that must have no finding, though its values may overflow."""
    done = run(body, *arrays, **settings)
    assert [finding for finding in done.findings if finding.code != "non-finite"] == []
    return done.output


def findings(body, *arrays, **settings):
    try:
        return run(body, *arrays, **settings).findings
    except wb.KernelError as error:
        return error.findings


def only(found, code, *words):
    assert [finding.code for finding in found] == [code]
    assert all(word in found[0].message for word in words), found[0].message


def into(instruction, shape=None, dtype=None, buffer=nl.sbuf):
    """A body that calls `instruction(dst, *tiles)`. `dst` is like the first tile by default."""

    def body(*tiles):
        dst = tile(shape or tiles[0].shape, dtype or tiles[0].dtype, buffer)
        instruction(dst, *tiles)
        return dst

    return body

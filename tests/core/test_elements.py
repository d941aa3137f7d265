"""Element tracking on random traces, against an oracle that lists every byte."""

import itertools
import math
import random

import numpy as np
import pytest

from workbench.analysis.checks import check
from workbench.core.elements import ElementMaps
from workbench.core.platform.targets import find_target
from workbench.core.trace import Buffer, Instruction, Region, Trace

DTYPES = {1: "uint8", 2: "uint16", 4: "uint32"}


def random_buffer(rng, number, space):
    itemsize = rng.choice((1, 2, 4))
    partitions = 1 if space == "shared_hbm" else rng.choice((1, 3, 128))
    row_bytes = 24 if space == "shared_hbm" else rng.choice((4, 8))
    address = None
    if space != "shared_hbm" and rng.random() < 0.5:
        address = (0 if partitions == 128 else rng.choice((0, 32)), rng.choice((0, 2, 4)))
    shape = (partitions, row_bytes // itemsize)
    dtype = DTYPES[itemsize]
    fields = number, "", space, shape, dtype, partitions, row_bytes
    return Buffer(*fields, address=address, stack=(("k", 0),))


def random_region(rng, buffer):
    itemsize = rng.choice((1, 2, 4))
    row = buffer.row_bytes // itemsize
    while True:
        top = rng.choice((0, 0, rng.randrange(buffer.partitions)))
        height = rng.choice((buffer.partitions - top, 1))
        counts = [rng.choice((1, 2, row)) for _ in range(rng.choice((1, 1, 2)))]
        steps = [rng.choice((1, 1, 1, 0, 2, -1)) for _ in counts]
        left = rng.choice((0, rng.randrange(row)))
        indirect = rng.choice(("", "", "", "scalar", "vector"))
        shifts = [rng.randrange(3) for _ in range({"": 0, "scalar": 1, "vector": 2}[indirect])]
        reach = [(count - 1) * step for count, step in zip(counts, steps, strict=True)]
        low, high = left + sum(min(r, 0) for r in reach), left + sum(max(r, 0) for r in reach)
        if low >= 0 and high + max(shifts, default=0) < row:
            break
    first = (2, 0) if indirect == "vector" else (height, row)
    return Region(
        buffer, DTYPES[itemsize], itemsize, (first[0], *counts), (first[1], *steps),
        top * row + left, indirect, np.array(shifts) if indirect else None,
    )  # fmt: skip


def bytes_of(region):
    buffer, touched = region.buffer, set()
    memory = buffer.space if buffer.address else buffer.id
    top, left = buffer.address or (0, 0)
    for shift in [0] if region.shifts is None else region.shifts.tolist():
        for index in itertools.product(*map(range, region.shape)):
            element = region.offset + shift + math.fsum(map(int.__mul__, index, region.strides))
            partition, byte = divmod(int(element) * region.itemsize, buffer.row_bytes)
            touched |= {(memory, top + partition, left + byte + b) for b in range(region.itemsize)}
    return touched


def element_of(region, index):
    shifts = region.shifts[index[0] :][:1] if region.indirect == "vector" else region.shifts
    offset = region.offset + sum(map(int.__mul__, index, region.strides))
    return region._replace(shape=(1,), strides=(0,), offset=offset, shifts=shifts)


@pytest.mark.parametrize("space", ["sbuf", "shared_hbm"])
def test_marks_are_found_through_any_other_view(space):
    outcomes = set()
    for seed in range(30):
        rng, masks = random.Random(seed), np.random.default_rng(seed)
        buffers = [random_buffer(rng, number, space) for number in range(2)]
        maps, marked = ElementMaps(find_target("trn2")), set()
        for _ in range(6):
            region = random_region(rng, rng.choice(buffers))
            touched = {i: bytes_of(element_of(region, i)) for i in np.ndindex(region.shape)}
            found = maps[region.buffer].marked(region)
            assert all(found[i] == bool(own & marked) for i, own in touched.items()), seed
            outcomes.update(found.flat)
            rows = rng.choice((1, region.shape[0]))
            mask = np.broadcast_to(masks.random((rows, *region.shape[1:])) < 0.3, region.shape)
            maps[region.buffer].mark(region, mask)
            marked.update(*(own for i, own in touched.items() if mask[i]))
    assert outcomes == {True, False}


def instruction(engine, reads, writes, attrs, line, core=0, op="dma_copy"):
    return Instruction(op, engine, reads, writes, attrs, (("k", line),), core)


def flagged(trace, code):
    return {
        finding.line
        for finding in check(trace, lambda: None, finished=False)
        if finding.code == code
    }


@pytest.mark.parametrize("space", ["sbuf", "shared_hbm"])
def test_uninitialized_reads(space):
    outcomes = set()
    for seed in range(60):
        rng = random.Random(seed)
        buffers = [random_buffer(rng, number, space) for number in range(2)]
        trace, written, expected = Trace("k", "trn1", 1, "0.7", buffers=buffers), set(), set()
        for line in range(1, 17):
            region = random_region(rng, rng.choice(buffers))
            if rng.random() < 0.5:
                trace.instructions.append(instruction("dma", (), (region,), {}, line))
                written |= bytes_of(region)
            else:
                trace.instructions.append(instruction("dma", (region,), (), {}, line))
                outcomes.add(bytes_of(region) <= written)
                if not bytes_of(region) <= written:
                    expected.add(line)
        assert flagged(trace, "uninitialized-read") == expected, seed
    assert outcomes == {True, False}


def test_accumulation():
    for seed in range(40):
        rng = random.Random(seed)
        buffers = [random_buffer(rng, number, "psum") for number in range(2)]
        trace, started, expected = Trace("k", "trn2", 1, "0.7", buffers=buffers), set(), set()
        for line in range(1, 13):
            region = random_region(rng, rng.choice(buffers))
            engine, adds = rng.choice((("vector", False), ("tensor", False), ("tensor", True)))
            attrs = {"adds": adds, "accumulate": adds}
            trace.instructions.append(instruction(engine, (), (region,), attrs, line))
            touched = bytes_of(region)
            if adds and not touched <= started:
                expected.add(line)
            started = started | touched if engine == "tensor" else started - touched
        assert flagged(trace, "psum-accumulate") == expected, seed


def test_races():
    outcomes = set()
    for seed in range(300):
        rng = random.Random(seed)
        buffer = random_buffer(rng, 0, "shared_hbm")
        buffer.role = "input"
        trace, expected = Trace("k", "trn2", 2, "0.7", buffers=[buffer]), False
        for phase in range(2):
            accesses = [
                (core, rng.random() < 0.4, random_region(rng, buffer))
                for core in (0, 1)
                for _ in range(rng.randrange(3))
            ]
            for core, writes, region in accesses:
                reads_and_writes = ((), (region,)) if writes else ((region,), ())
                attrs = {"value": len(trace)}
                trace.instructions.append(
                    instruction("dma", *reads_and_writes, attrs, len(trace), core, "dma_compute")
                )
            for core in (0, 1):
                trace.instructions.append(
                    instruction(
                        "gpsimd", (), (), {"sync": phase, "buffer": 0}, 0, core, "core_barrier"
                    )
                )
            expected |= any(
                a[0] != b[0] and (a[1] or b[1]) and bool(bytes_of(a[2]) & bytes_of(b[2]))
                for a, b in itertools.combinations(accesses, 2)
            )
        outcomes.add(expected)
        assert bool(flagged(trace, "core-race")) == expected, seed
    assert outcomes == {True, False}

"""Small changes to a kernel's recorded steps, each of which undoes one usual kind of mistake."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter, mul
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from workbench.core.findings import Stack
from workbench.core.trace import CONSTANTS, Buffer, Region, row_major_strides
from workbench.emulator.machine.call import Call, Issue
from workbench.emulator.machine.objects import reduce_cmd
from workbench.emulator.numerics.operators import COMPARISONS, name_of

_ALIKE = (
    ("add", "subtract", "multiply", "maximum", "minimum", "divide"),
    ("exp", "copy", "square", "sqrt", "rsqrt", "reciprocal", "log", "abs"),
    ("relu", "copy", "sigmoid", "tanh", "silu", "gelu", "gelu_apprx_tanh", "exp"),
    ("sin", "cos"),
    ("bitwise_and", "bitwise_or", "bitwise_xor"),
    ("left_shift", "right_shift"),
    COMPARISONS,
)
_SWITCHES = ("reverse0", "reverse1", "negate", "reverse_pred", "reduce_res_negate")
_BOUNDS = ("offset", "channel_multiplier", "range_start")
_MOST_CONSTANTS = 4  # that one instruction of the source takes in turn


class Site(NamedTuple):
    """The steps of one instruction in the source, from all the iterations of its loops."""

    stack: Stack  # as much of it as they share
    steps: list[Issue]

    def values(self, name: str) -> list[Any]:
        return [step.operands.get(name, step.defaults.get(name)) for step in self.steps]

    def tensors(self) -> dict[str, list[Region]]:
        found = {name: self.values(name) for name in self.steps[0].operands}
        return {name: v for name, v in found.items() if all(type(r) is Region for r in v)}


class Change(NamedTuple):
    site: Site
    words: str  # which complete "if ..."
    operands: dict[str, Any]  # each one's new value, or a list with one for each step
    rework: Callable[[Issue], Issue | None] | None = None  # None from it leaves the step out

    def step(self, at: int) -> Issue | None:
        old = self.site.steps[at]
        new = {name: v[at] if type(v) in (list, _Moved) else v for name, v in self.operands.items()}
        written = (new["dst"], *old.written[1:]) if "dst" in new else old.written
        changed = replace(old, operands=old.operands | new, written=written)
        return self.rework(old) if self.rework else changed

    @property
    def is_of_view(self) -> bool:
        return len(self.operands.keys() & self.site.tensors().keys()) == 1


def family(buffer: Buffer) -> Hashable:
    """The same for the tiles that one line makes in turn, such as a legacy tensor's blocks."""
    given = buffer.role == "input" and buffer.id
    return buffer.stack, buffer.shape, buffer.memory, given


def sites_of(steps: Sequence[Issue]) -> list[Site]:
    """A helper's instruction is one site for all of its callers, and another for each."""
    groups: defaultdict[tuple[Any, ...], list[Issue]] = defaultdict(list)
    for step in (step for step in steps if step.written):
        operators = (name_of(value) for value in step.operands.values() if callable(value))
        given = (b.name for b in step.uses() if isinstance(b, Buffer) and b.role == "input")
        kind = step.op, *operators, *given
        for depth in range(len(step.stack)):
            groups[step.stack[: depth + 1], kind].append(step)
    distinct = {tuple(own): Site(key[0], own) for key, own in reversed(groups.items())}
    return list(distinct.values())


def operators(site: Site) -> Iterator[Change]:
    for name, value in site.steps[0].operands.items():
        old = name_of(value) if callable(value) else ""
        for new in dict.fromkeys(n for alike in _ALIKE if old in alike for n in alike if n != old):
            yield Change(site, f"{name} is {new}, not {old}", {name: SimpleNamespace(__name__=new)})


def swaps(site: Site) -> Iterator[Change]:
    read = {name: regions for name, regions in site.tensors().items() if name != "dst"}
    for (one, first), (other, second) in itertools.combinations(read.items(), 2):
        if first[0].shape == second[0].shape:
            yield Change(site, f"{one} and {other} change places", {one: second, other: first})
    for name in (name for name in _SWITCHES if name in site.steps[0].defaults):
        flipped = not site.values(name)[0]
        yield Change(site, f"{name} is {flipped}", {name: flipped})


def bounds(site: Site) -> Iterator[Change]:
    """Of a mask or an iota."""
    for name in _BOUNDS:
        if all(isinstance(value, int | np.integer) for value in site.values(name)):
            old, sizes = np.array(site.values(name)), site.steps[0].written[0].shape
            for new in (*(old + way * n for n in (1, *sizes) for way in (1, -1)), -old, 0 * old):
                yield Change(site, f"{name} {_goes(old, new)}", {name: new.tolist()})
    for at, (old, count) in enumerate(pattern := site.steps[0].operands.get("pattern", ())):
        for step in (-old, old + 1, old - 1):
            pairs = (*pattern[:at], [step, count], *pattern[at + 1 :])
            yield Change(site, f"pattern is {list(pairs)}", {"pattern": pairs})


def _goes(old: np.ndarray, new: np.ndarray) -> str:
    """Around the first step at which they differ."""
    start = max(int(np.argmax(old != new)) - 1, 0)
    now, was = (", ".join(map(str, values[start : start + 4])) for values in (new, old))
    return f"{'goes' if len(old) > 1 else 'is'} {now}, not {was}"


def accumulations(site: Site) -> Iterator[Change]:
    steps = site.steps
    firsts = {step.written[-1][:6]: step for step in reversed(steps)}
    later = set(steps) - set(firsts.values())  # which write where an earlier one did
    if "accumulate" in steps[0].defaults:
        yield Change(site, "it accumulates after its first product", {"accumulate": None})
        yield Change(site, "it does not accumulate", {"accumulate": False})
    elif steps[0].operands.get("reduce_cmd", reduce_cmd.idle) is not reduce_cmd.idle:
        commands = [reduce_cmd["reduce" if step in later else "reset_reduce"] for step in steps]
        yield Change(site, "only its first part resets the sum", {"reduce_cmd": commands})
        for command in (reduce_cmd.reduce, reduce_cmd.reset_reduce):
            yield Change(site, f"reduce_cmd is {command.name}", {"reduce_cmd": command})
    elif later and "dst" in site.tensors():
        yield Change(site, "it adds to dst", {}, lambda s: _adding(s) if s in later else s)
        yield Change(site, "it runs before its loop", {}, lambda s: None if s in later else s)


def _adding(step: Issue) -> Issue:
    def body(call: Call, total: Any, **operands: Any) -> None:
        before = call.read(total).astype(np.float32)
        step.body(call, **operands)
        call.write(total, (before + call.read(total)).astype(total.dtype.storage))

    return replace(step, body=body, operands={**step.operands, "total": step.operands["dst"]})


def omissions(site: Site) -> Iterator[Change]:
    yield Change(site, "it is left out, and so overwrites nothing", {}, lambda _: None)


def constants(site: Site, unstated: bool) -> Iterator[tuple[float, Callable[[float], Change]]]:
    """Each number that it computes with, and the way to put another in its place."""

    def change(name: str, old: float, new: float) -> Change:
        values = [v if type(v) is Region or (v or 0) != old else new for v in site.values(name)]
        return Change(site, f"{name} is {new:.5g}, not {old:.5g}", {name: values})

    for name in (name for name in CONSTANTS if name in site.steps[0].defaults):
        given = (0 if v is None and name == "bias" else v for v in site.values(name))
        numbers = {float(v) for v in given if isinstance(v, int | float | np.generic)}
        is_neutral = numbers == {{"scale": 1, "bias": 0}.get(name)}
        if len(numbers) <= _MOST_CONSTANTS and is_neutral == unstated:
            yield from ((old, partial(change, name, old)) for old in sorted(numbers))


def layouts(site: Site) -> Iterator[Change]:
    for name, regions in site.tensors().items():
        shape, old = regions[0].shape, regions[0].strides
        news = {(old[0], *row_major_strides(shape[:0:-1])[::-1]): "has its free axes reversed"}
        for axis, stride in enumerate(old):
            for new in (stride * 2, stride // 2 or 1, row_major_strides(shape)[axis]):
                news[*old[:axis], new, *old[axis + 1 :]] = f"steps by {new} on axis {axis}"
        news[old[0], *row_major_strides(shape[1:])] = "is dense"
        for one, other in itertools.combinations(range(len(shape)), 2):
            if shape[one] == shape[other] and name != "dst":
                order = ({one: other, other: one}.get(axis, axis) for axis in range(len(shape)))
                news[tuple(old[axis] for axis in order)] = "is transposed"
        for strides, words in reversed(news.items()):
            if strides != old and (words == "is transposed" or _fits(regions[0], strides=strides)):
                views = [region._replace(strides=strides) for region in regions]
                yield Change(site, f"{name} {words}", {name: views})


def _fits(region: Region, **fields: Any) -> bool:
    new, buffer = region._replace(**fields), region.buffer
    low, high = new.span()
    in_step = buffer.partitions == 1 or new.strides[0] == region.strides[0]
    return in_step and min(new.shape) > 0 and low >= 0 and high * new.itemsize <= buffer.row_bytes


def extents(site: Site) -> Iterator[Change]:
    """A slice or a mask that ends or starts too soon or too late."""

    def resized(region: Region, axis: int, more: int, end: str) -> Region:
        shape = (*region.shape[:axis], region.shape[axis] + more, *region.shape[axis + 1 :])
        offset = region.offset - (end == "start") * more * region.strides[axis]
        return region._replace(shape=shape, offset=offset)

    tensors = site.tensors()
    for axis, size in sorted(
        {each for own in tensors.values() for each in enumerate(own[-1].shape)}
    ):
        alike = {n: own for n, own in tensors.items() if own[-1].shape[axis : axis + 1] == (size,)}
        rests = (full - size for own in alike.values() for full in own[-1].buffer.shape[axis:][:1])
        for more, end in itertools.product(sorted({1, -1, size, *rests} - {0}), ("end", "start")):
            if all(_fits(resized(own[-1], axis, more, end)) for own in alike.values()):
                new = {n: [resized(r, axis, more, end) for r in own] for n, own in alike.items()}
                yield Change(site, f"axis {axis} has {more:+} elements at its {end}", new)


@dataclass
class _Moved:
    """An operand at other indices. A trial needs only a few steps of a long loop."""

    regions: list[Region]
    index: np.ndarray
    shifts: np.ndarray
    stride: int  # 0 among tiles
    families: dict[Hashable, list[Buffer]]

    def __getitem__(self, at: int) -> Region:
        old = self.regions[at]
        buffer = old.buffer if self.stride else self.families[family(old.buffer)][self.index[at]]
        return old._replace(buffer=buffer, offset=old.offset + int(self.shifts[at]) * self.stride)


class Places:
    """Changes to where an operand lies: in which tile, and at which index of it.

    The trace has no loop counters. They are guessed as the digits of a step's number, and from the
    indices that other sites of as many steps go through.
    """

    def __init__(self, steps: Sequence[Issue], sites: Sequence[Site]) -> None:
        self._order = {step: at for at, step in enumerate(steps)}
        self._made = {r.buffer: self._order[step] for step in reversed(steps) for r in step.written}
        self._families = defaultdict[Hashable, list[Buffer]](list)
        self._number: dict[Buffer, int] = {}  # within its family
        for buffer in dict.fromkeys(b for s in steps for b in s.uses() if type(b) is Buffer):
            self._number[buffer] = len(self._families[family(buffer)])
            self._families[family(buffer)].append(buffer)
        self._counters = defaultdict[int, set[tuple[int, ...]]](set)
        for regions in (regions for site in sites for regions in site.tensors().values()):
            for _, index, *_ in self._axes(regions):
                self._counters[len(index)].add(
                    (*np.unique(index, return_inverse=True)[1].tolist(),)
                )
        for count, counters in self._counters.items():
            divisors = [n for n in range(1, count + 1) if count % n == 0]
            pairs = (pair for pair in itertools.combinations(divisors, 2) if pair[1] % pair[0] == 0)
            counters.update(
                tuple(n % outer // inner for n in range(count)) for inner, outer in pairs
            )

    def _axes(
        self, regions: Sequence[Region]
    ) -> Iterator[tuple[str, np.ndarray, Any, int, set[int]]]:
        """A name, the index at each step, the last that fits, the stride, and a loop's advances."""
        first, buffers = regions[0], [region.buffer for region in regions]
        last = np.array([len(self._families[family(buffer)]) - 1 for buffer in buffers])
        yield "tile", np.array([self._number[buffer] for buffer in buffers]), last, 0, {1}
        shape = first.buffer.shape
        if all(r.buffer.shape == shape and r.dtype == r.buffer.dtype for r in regions):
            starts = np.array([region.offset for region in regions])
            spans = np.array([sum(map(mul, r.shape, r.strides)) - sum(r.strides) for r in regions])
            for axis, stride in enumerate(row_major_strides(shape)):
                index, lengths = starts // stride % shape[axis], spans // stride % shape[axis] + 1
                advances = np.multiply(first.shape, first.strides) // stride % shape[axis]
                units = {lengths[0], *advances} - {0}
                yield f"index on axis {axis}", index, shape[axis] - lengths, stride, units

    def moves(self, site: Site, spreading: bool) -> Iterator[Change]:
        """The likelier ones are `spreading`: the operand then reaches more of its tensor."""
        counters = np.array(sorted(self._counters[len(site.steps)]))
        for name, regions in site.tensors().items():
            places = np.array([region.offset + (region.buffer.id << 40) for region in regions])
            before = len(np.unique(places))
            for what, old, last, stride, units in self._axes(regions):
                news = [old * 2, old // 2, old * 0, last - old, last, old + 1, old - 1]
                for unit in sorted(units):
                    news += [old + unit, old - unit, np.maximum(old - unit, 0)]
                    for base, way in ((0, unit), (old, unit), (old, -unit), (old % unit, unit)):
                        news += [*(base + way * counters)]
                tried = np.array(news)
                fits = (tried != old).any(1) & ((tried >= 0) & (tried <= last)).all(1)
                for new in {each.tobytes(): each for each in tried[fits]}.values():
                    reached = len(np.unique(places + (new - old) * (stride or 1 << 52)))
                    if spreading == (reached > before and (new == last).any()):
                        views = _Moved(regions, new, new - old, stride, self._families)
                        yield Change(site, f"{name}'s {what} {_goes(old, new)}", {name: views})

    def tensors(self, site: Site) -> Iterator[Change]:
        """Another variable of the same shape and type, as it stands when the step runs."""
        times = [self._order[step] for step in site.steps]
        kind, operands = attrgetter("shape", "dtype", "rank"), site.tensors().items()
        for (name, regions), tiles in itertools.product(operands, self._families.values()):
            old, new = regions[-1].buffer, tiles[0]
            if kind(new) == kind(old) and old not in tiles:
                latest = np.searchsorted([self._made.get(tile, -1) for tile in tiles], times) - 1
                pairs = zip(regions, latest, strict=True)
                views = [r._replace(buffer=tiles[at]) if at >= 0 else r for r, at in pairs]
                which = new.name or f"the tensor of line {new.line}"
                yield Change(site, f"{name} is {which}", {name: views})

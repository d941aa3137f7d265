"""Finds the instructions that made the NaNs and infinities in a kernel's outputs.

A run keeps no values, so the trace of one with such outputs is replayed to see where they were.
A run whose outputs are finite costs one look at them.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from workbench.analysis.dependence import KEPT, Link, Mask, Source, Wanted, element, keeps_dst
from workbench.core.findings import Finding
from workbench.core.rules import RULES
from workbench.core.trace import Instruction, Region, Trace
from workbench.core.values import dtypes
from workbench.core.values.comparing import index_of_largest
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.replay import Inputs, replay
from workbench.emulator.machine.watchers import Operand, Sampler, Watcher
from workbench.emulator.numerics.casts import to_float32

_AWAY_FROM_ZERO = "Keep the operand away from zero, by adding an epsilon or with nl.maximum"
_POSITIVE = "Keep the operand positive, by adding an epsilon or with nl.maximum"
_CURES = {
    "exp": "Keep the operand small, as max(x, 0) + log(1 + exp(-abs(x))) does for softplus",
    **dict.fromkeys(("reciprocal", "divide"), _AWAY_FROM_ZERO),
    **dict.fromkeys(("log", "sqrt", "rsqrt"), _POSITIVE),
}
_FINITE_MASK = "Leave an element of each row unmasked, or mask with a finite value such as -3e38"
_NEUTRAL = {"bias": 0, "scale": 1, "max_value": 0, "reduce_init": 0}


class Origin(NamedTuple):
    """An `element` of what `trace[position]` wrote to its region `number`."""

    position: int
    number: int
    element: tuple[int, ...]
    from_finite: bool  # or else a NaN, made from infinities


def operand_of(source: Source) -> Operand:
    if source.operand == KEPT:
        return Operand(source.position, "kept", 0)
    return Operand(source.position, "read", source.operand)


class NonFinite(Watcher):
    """Where each operand held a NaN or an infinity, as compressed bits."""

    def __init__(self) -> None:
        self._places: dict[Operand, bytes] = {}
        self._has_scales = False

    def wants_operand(self, operand: Operand) -> bool:
        instruction = self.trace[operand.position]
        indirect = any(region.indirect for region in instruction.reads)  # it may skip rows
        return operand.role != "kept" or indirect or keeps_dst(instruction)

    def see(self, operand: Operand, values: np.ndarray) -> None:
        self._has_scales |= self.trace[operand.position].traits.values_per_element > 1
        if self._has_scales and values.dtype == np.uint8:  # MX scales travel so, and 255 is NaN
            values = values.view(dtypes.float8_e8m0fnu.storage)
        if values.dtype.kind not in "iub" and not (finite := np.isfinite(to_float32(values))).all():
            bits = np.packbits([~finite, np.isnan(to_float32(values))])
            self._places[operand] = zlib.compress(bits.tobytes(), 1)

    def masks(self, operand: Operand, shape: tuple[int, ...]) -> np.ndarray:
        """Two: of the elements that are not finite, and of the NaNs among them."""
        if operand not in self._places:
            return np.zeros((2, *shape), bool)
        bits = np.frombuffer(zlib.decompress(self._places[operand]), np.uint8)
        return np.unpackbits(bits, count=2 * int(np.prod(shape))).view(bool).reshape(2, *shape)

    def writers(self) -> list[Operand]:
        return sorted(operand for operand in self._places if operand.role == "written")

    def follow(self, link: Link) -> None:
        """Leave among its sources only what is not finite, if any of it is."""
        unfit = [self._of(operand_of(source), source.mask)[0] for source in link.sources]
        if any(mask.any() for mask in unfit):
            for source, mask in zip(link.sources, unfit, strict=True):
                source.mask[...] = mask

    def origins(self, seeds: Iterable[tuple[Region, Mask]]) -> list[Origin]:
        """The first at each line, in order."""
        found: list[Origin] = []
        sums: dict[str, Origin] = {}  # by engine: overflows, unless an earlier part was not finite
        masked = False
        wanted = Wanted(self.trace, seeds)
        for link in wanted.walk():
            instruction = self.trace[link.position]
            given = [self._of(operand_of(source), source.mask) for source in link.sources]
            for source, masks in zip(link.sources, given, strict=True):
                source.mask[...] = masks[0]
            masked |= _is_a_mask(instruction)
            made = self._made(link)
            origin = _origin_in(link, instruction, made, given)
            if link.summed is not None and made[0].any():
                sums.pop(instruction.engine, None)
            if origin and origin.number and link.continues:
                sums[instruction.engine] = origin
            elif origin:
                found.append(origin)
        # A NaN made from infinities is the fault only if those were meant, as a mask's are.
        chosen = [origin for origin in (*sums.values(), *found) if origin.from_finite]
        if not chosen and (masked or self._are_masks(wanted)):
            chosen = [o for o in found if masked or self.trace[o.position].traits.kind != "matmul"]
        return sorted({self.trace[origin.position].stack: origin for origin in chosen}.values())

    def _are_masks(self, wanted: Wanted) -> bool:
        """Whether the infinities that came from arguments are all negative."""
        given = (region for region, _ in self.results if region.buffer.role == "input")
        values = np.concatenate([[], *(to_float32(self.result(r, wanted.mask(r))) for r in given)])
        return bool(np.isneginf(values).any() and not np.isposinf(values).any())

    def _of(self, operand: Operand, wanted: Mask) -> np.ndarray:
        return self.masks(operand, wanted.shape) & wanted

    def _made(self, link: Link) -> list[np.ndarray]:
        wanted = list(link.written)
        if link.summed is not None:
            wanted[0] = wanted[0] | link.summed.reshape((-1,) + (1,) * (wanted[0].ndim - 1))
        return [self._of(Operand(link.position, "written", n), m) for n, m in enumerate(wanted)]


def _is_a_mask(instruction: Instruction) -> bool:
    """Whether it may write an infinity or a NaN that the kernel spells out."""
    spelt = not np.isfinite([*instruction.constants.values()]).all()
    return spelt or instruction.traits.flow == "select"


def _origin_in(
    link: Link, instruction: Instruction, made: list[np.ndarray], given: list[np.ndarray]
) -> Origin | None:
    """An element that is not finite though its sources are, or a NaN though none of them is."""
    flow = instruction.traits.flow
    if not given or flow == "select" or np.isnan([*instruction.constants.values()]).any():
        return None
    for number, new in enumerate(masks.copy() for masks in made):
        for masks in given:
            if flow == "same" and masks.size == new.size:
                new &= ~masks.reshape(new.shape)
            else:
                by_row = flow not in ("", "column") and masks.shape[1] == new.shape[1]
                rows = masks.reshape(2, masks.shape[1] if by_row else 1, -1).any(2)
                new &= ~rows.reshape(rows.shape + (1,) * (new.ndim - 2))
        new[0] &= not _is_a_mask(instruction)
        if new.any():
            kind, *index = index_of_largest(new)
            return Origin(link.position, number, tuple(index), from_finite=kind == 0)
    return None


def findings_at(origins: Sequence[Origin], trace: Trace, inputs: Inputs) -> list[Finding]:
    """Replays the trace once more, for the operands of those elements."""
    chosen: dict[Origin, dict[Operand, np.ndarray]] = {}
    for origin in origins:
        region = trace[origin.position].writes[origin.number]
        mask = element(region, origin.element)
        link = Wanted(trace, [(region, mask)]).step(origin.position)
        chosen[origin] = {Operand(origin.position, "written", origin.number): np.flatnonzero(mask)}
        for source in link.sources if link else ():
            chosen[origin][operand_of(source)] = np.flatnonzero(source.mask)
    sampler = Sampler({name: at for places in chosen.values() for name, at in places.items()})
    if origins:
        replay(trace, inputs, sampler)
    return [
        finding
        for origin, places in chosen.items()
        for finding in _finding(origin, trace, *(sampler.values[name] for name in places))
    ]


def in_words(values: np.ndarray) -> str:
    if values.size == 1 or values.min() == values.max():
        value = float(values.flat[0])
        return f"{value:.10g}" if value.is_integer() and abs(value) <= 2**32 else f"{value:.6g}"
    if np.isnan(values).any():
        return "NaNs"
    return f"values of {values.min():.4g} to {values.max():.4g}"


def operands_in_words(instruction: Instruction, operands: Iterable[np.ndarray]) -> str:
    given = instruction.constants.items()
    constants = (f"{name}={value:.6g}" for name, value in given if value != _NEUTRAL.get(name))
    return " and ".join([*(in_words(values) for values in operands if values.size), *constants])


def _is_summed(trace: Trace, position: int) -> bool:
    """Whether a sum takes in what the instruction wrote, as in a softmax."""
    reached = {region.buffer for region in trace[position].writes}
    for step in trace[position + 1 :]:
        if any(region.buffer in reached for region in step.reads):
            if step.traits.flow == "axes" or step.traits.kind == "matmul":
                return True
            if "log" not in step.operators:
                reached.update(region.buffer for region in step.writes)
    return bool(trace[position].writes[1:])


def _finding(
    origin: Origin, trace: Trace, made: np.ndarray, *operands: np.ndarray
) -> tuple[Finding, ...]:
    instruction = trace[origin.position]
    operators = (*instruction.operators, instruction.op)
    cure = next((_CURES[name] for name in operators if name in _CURES), None)
    if cure == _CURES["exp"] and _is_summed(trace, origin.position):
        cure = "Subtract each row's maximum first"
    dtype = instruction.writes[origin.number].dtype
    problem = (
        f"{instruction.label} made {in_words(made)} in {dtype} "
        f"from {operands_in_words(instruction, operands)}, and that reaches an output"
    )
    if origin.number:
        problem, cure = f"the sum in {problem}", None
    return RULES["non-finite"].broken(
        trace, problem, instruction.stack, cure if origin.from_finite else _FINITE_MASK
    )


def non_finite_findings(trace: Trace, results: Sequence[Tensor], inputs: Inputs) -> list[Finding]:
    """`inputs` are the kernel's arguments as they were before this run."""
    floats = (tensor for tensor in results if tensor.dtype in dtypes.FLOATS)
    seeds = [(t._region, ~np.isfinite(t._elements())) for t in floats if not _is_finite(t)]
    # Elements that nothing wrote hold NaN too, and need no replay.
    if not seeds or all(only_moves(trace[link.position]) for link in Wanted(trace, seeds).walk()):
        return []
    replay(trace, inputs, seen := NonFinite())
    return findings_at(seen.origins(seeds), trace, inputs)


def _is_finite(tensor: Tensor) -> bool:
    """By its bits, as NumPy is slow to test narrow floats: all past the largest are not finite."""
    values, size = tensor._elements(), tensor.dtype.itemsize
    largest = int(np.array(ml_dtypes.finfo(values.dtype).max, values.dtype).view(f"u{size}"))
    positive, negative = (int(values.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
    return positive <= largest and negative <= largest + 2 ** (8 * size - 1)


def only_moves(instruction: Instruction) -> bool:
    """Whether each value that it writes is one that it read, or a constant."""
    op, dst = instruction.traits, instruction.writes[0].dtype
    given = {region.dtype for region in instruction.reads[:1]}
    if op.flow == "select":  # beside a predicate of integers
        given = {region.dtype for region in instruction.reads if region.dtype in dtypes.FLOATS}
    elif not (op.copies or op.transposes or op.swaps_cores or op.gathers):
        return False
    return given <= ({*dtypes.FLOATS} if dst == "float32" else {dst})

"""All-reduce across chips: a discrete-event simulation that moves and sums the arrays."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from workbench.analysis.timing import fabric
from workbench.analysis.timing.fabric import Network
from workbench.analysis.timing.topology import (
    DEFAULT_SLOTS,
    TIERS,
    Hop,
    Tier,
    Topology,
    Torus,
    preset,
)
from workbench.core import text
from workbench.core.arguments import integer, one_of
from workbench.core.process.frames import brief_interrupts
from workbench.core.showable import Card, Facts, Showable
from workbench.core.values.arrays import Spec
from workbench.core.values.dtypes import as_dtype
from workbench.operations.launching import is_float, read_operand

_ALGORITHMS = {"hierarchical": fabric.hierarchical, "ring": fabric.ring}
_MAX_MESSAGES = 2**22


class AllReduce(Showable):
    """What one all-reduce gave. Every time is modelled."""

    def __init__(
        self, inputs: list[Any], network: Network, algorithm: str, buffer: str | Tier
    ) -> None:
        self.topology, self.algorithm, self.buffer = network.topology, algorithm, buffer
        payloads = dict(enumerate(map(_flatten, inputs)))
        with np.errstate(all="ignore"):
            sums, self.finish_ns = network.run(_ALGORITHMS[algorithm](network, payloads))
        self.total_ns = max(self.finish_ns)
        self.outputs = inputs  # by rank, as `finish_ns` is
        if not isinstance(inputs[0], Spec):
            self.outputs = [total.reshape(inputs[0].shape) for total in sums]
            _refuse_overflow(inputs, self.outputs[0])
        self.payload_bytes = fabric.bytes_of(payloads[0])
        self.messages = network.messages  # without their credits
        self.queued_ns = sum(wire.queued_ns for wire in network.wires.values())  # for a link
        self.stalled_ns = network.stalled_ns  # for a credit
        busy = {key: wire.busy_ns for key, wire in network.wires.items()}
        self.link_busy_ns = {hop: ns for hop, ns in busy.items() if isinstance(hop, Hop) and ns}

    def __repr__(self) -> str:
        return (
            f"{self.algorithm} all-reduce of {self.payload_bytes:,} bytes on {self.topology}, "
            f"slots in {self.buffer}: {self.total_ns:,.1f} ns modelled, {self.messages:,} messages"
        )

    def _card(self) -> Card:
        summary = {
            "time": f"{text.duration(self.total_ns)} modelled",
            "payload": f"{text.size(self.payload_bytes)} a rank, {len(self.outputs):,} ranks",
            "slots in": str(self.buffer),
            "messages": f"{self.messages:,}",
            "all waits for links": f"{text.duration(self.queued_ns)} modelled",
            "all waits for credits": f"{text.duration(self.stalled_ns)} modelled",
        }
        return Card(f"{self.algorithm} all-reduce", Facts(summary), note=repr(self.topology))


@brief_interrupts()
def all_reduce(
    arrays: Iterable[Any],
    topology: Topology | str | int,
    buffer: str | Tier = "hbm",
    algorithm: str = "hierarchical",
    slots: int = DEFAULT_SLOTS,
) -> AllReduce:
    """Sum `arrays`, one for each rank, so that every rank ends with the sum.

    `topology` is a `Ring`, `Torus` or `Mesh`, an instance type, or the number of chips in a square
    torus. `buffer` says where the slots live: a name in `TIERS`, or a `Tier`. A receiver keeps
    `slots` of them for each sender. With a `Spec` for each rank, only the time is worked out.
    """
    topology = _find_topology(topology)
    tier = buffer if isinstance(buffer, Tier) else TIERS[one_of("buffer", buffer, TIERS)]
    one_of("algorithm", algorithm, _ALGORITHMS)
    network = Network(topology, tier, integer("slots", slots, 1))
    _refuse_too_many_messages(topology, algorithm)
    return AllReduce(_one_for_each_rank(arrays, topology), network, algorithm, buffer)


def _find_topology(given: Any) -> Topology:
    if isinstance(given, Topology):
        return given
    if isinstance(given, str):
        return preset(given)
    if isinstance(given, int | np.integer):
        return Torus(given)  # type: ignore[arg-type]
    raise TypeError(
        "topology must be a Ring, a Torus, a Mesh, an instance type or a number of chips, "
        f"not {given!r}"
    )


def _refuse_too_many_messages(topology: Topology, algorithm: str) -> None:
    if algorithm == "ring":
        messages = 2 * topology.ranks * (topology.ranks - 1)
    elif topology.wraps:
        across = topology.chips * (topology.width + topology.height - 2)
        messages = across + 2 * (topology.ranks - topology.chips)
    else:
        messages = 2 * (topology.ranks - 1)
    if messages > _MAX_MESSAGES:
        raise ValueError(
            f"the {algorithm} algorithm sends {messages:,} messages on {topology}, past the "
            f"limit of {_MAX_MESSAGES:,}. Use fewer ranks, or 'hierarchical' on a squarer grid"
        )


def _one_for_each_rank(arrays: Any, topology: Topology) -> list[Any]:
    if isinstance(arrays, str | Mapping) or not np.iterable(arrays):
        raise TypeError(f"arrays must be a list with one array a rank, not {type(arrays).__name__}")
    inputs = [read_operand(f"arrays[{rank}]", array) for rank, array in enumerate(arrays)]
    if len(inputs) != topology.ranks:
        each, left = divmod(len(inputs), topology.chips)
        advice = (
            f". For {each} on each chip, give it ranks_per_chip={each}" if each and not left else ""
        )
        raise ValueError(
            f"{topology} has {topology.ranks:,} ranks, but got {len(inputs):,} arrays{advice}"
        )
    first = _describe(inputs[0])
    for rank, array in enumerate(inputs):
        if _describe(array) != first:
            raise ValueError(
                f"every rank needs one shape and dtype, but arrays[0] is {first} and "
                f"arrays[{rank}] is {_describe(array)}"
            )
    dtype = inputs[0].dtype
    if isinstance(dtype, np.dtype) and not (dtype.kind in "iufc" or is_float(dtype)):
        raise TypeError(f"arrays must hold numbers to sum, not {dtype}")
    return inputs


def _describe(array: Any) -> str:
    return f"{'a Spec of ' if isinstance(array, Spec) else ''}{array.dtype}{list(array.shape)}"


def _flatten(array: Any) -> Any:
    if isinstance(array, Spec):
        return fabric.blank(math.prod(array.shape), as_dtype(array.dtype).itemsize)
    return array.reshape(-1)


def _refuse_overflow(inputs: list[np.ndarray], total: np.ndarray) -> None:
    if total.dtype.kind not in "iu":
        return
    rough = sum(array.astype(np.float64) for array in inputs)
    # A sum that wrapped is off by the dtype's whole range, far more than float64 rounds away.
    if np.any(np.abs(rough - total) > 2.0 ** (8 * total.itemsize - 1)):
        worst = np.ravel(rough)[np.argmax(np.abs(rough))]
        raise ValueError(f"a sum of {worst:.0f} does not fit {total.dtype}: use a wider dtype")

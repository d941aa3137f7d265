"""One descriptor for each instruction: its kind, its traits and its cost.

Checks, timing and pictures ask `instruction.traits`, and do not spell out instructions' names.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from workbench.core.platform import targets

Kind = Literal["matmul", "compute", "dma", "collective", "barrier", "register"]


class Rate(NamedTuple):
    """An instruction's cycles for each element in a partition, before any faster mode."""

    cycles: float
    basis: str
    source: str


@dataclass(frozen=True, slots=True)
class Op:
    kind: Kind
    rate: Rate | None = None  # on the Vector and Scalar engines
    gpsimd_rate: Rate | None = None

    # What it does to its operands.
    copies: bool = False  # dst gets the values of its first input
    transposes: bool = False
    combines: bool = False  # a DMA that reduces several sources to one
    gathers: bool = False  # it reads only the elements of its first input that an index names
    predicated: bool = False  # it keeps some elements of dst
    swaps_cores: bool = False  # dst gets the other core's input, unchanged
    pairwise: bool = False  # one operator on two tiles, which may swap if the operator commutes
    draws: bool = False  # it uses or changes a random generator's state
    fills: bool = False  # with one constant
    shuffles: bool = False  # whole partitions, by its `shuffle_mask`
    tests_pattern: bool = False  # it takes its input only where its `pattern` passes a comparison
    may_discard_dst: bool = False  # it is also run for its reduction alone, into a broadcast dst
    # The operands that take `.indirect()` views, beside dst. The first anchors dst's index.
    indirect_operands: tuple[str, ...] = ()
    # Which elements of its inputs an element of dst comes from: the same one; the same one or a
    # constant; its partition up to it; its partition; those along `axis`; its column; for each
    # write, the read in the same place. Else, all.
    flow: Literal["", "same", "select", "prefix", "partition", "axes", "column", "paired"] = ""
    values_per_element: int = 1
    traffic: Literal["", "reduce", "gather", "scatter", "exchange", "pairs", "ring"] = ""

    # What its cost depends on.
    uses_table: bool = False  # of an activation function
    ported_inputs: int = 0  # input tiles, if Vector can spread them over its ports
    packs_bfloat16: tuple[tuple[str, ...], ...] = ()  # with these operators, two to a cycle
    divides: bool = False  # at the target's `reciprocal_cycles`, which differ from its rate
    sorts_results: bool = False  # for a further cycle each


_ONE = Rate(1, targets.DOCUMENTED, targets.COST_TABLES)
_TWO = Rate(2, targets.DOCUMENTED, targets.COST_TABLES)
_QUARTER = Rate(1 / 4, targets.DOCUMENTED, targets.TRN3_GUIDE)
_ONE_INPUT = Rate(1, targets.ASSUMED, f"{targets.TRN1_GUIDE}: the rule for one input tile")
_TWO_INPUTS = Rate(2, targets.ASSUMED, f"{targets.TRN1_GUIDE}: the rule for two input tiles")
_RSQRT = Rate(4, targets.DOCUMENTED, "NKI API reference: rsqrt at a quarter of Scalar's rate")
_AS_RSQRT = Rate(4, targets.ASSUMED, "As activation")
_AS_IOTA = Rate(1, targets.ASSUMED, "As iota: no arithmetic on the data")
_AS_ADD = Rate(6.5, targets.ASSUMED, "As tensor_tensor, the one measured GpSimd loop")

_DATA, _SRC, _FACTORS = ("data",), ("src",), ("stationary", "moving")


def _activation(rate: Rate, gpsimd_rate: Rate) -> Op:
    return Op(
        "compute",
        rate,
        gpsimd_rate,
        flow="same",
        uses_table=True,
        may_discard_dst=True,
        indirect_operands=_DATA,
    )


OPS: dict[str, Op] = {
    "nc_matmul": Op("matmul", indirect_operands=_FACTORS),
    "nc_matmul_mx": Op("matmul", indirect_operands=_FACTORS, values_per_element=4),
    "nc_transpose": Op("compute", _ONE, transposes=True),
    "activation": _activation(_ONE, _RSQRT),
    "activation_reduce": _activation(_ONE, _AS_RSQRT),
    "activate2": _activation(_ONE_INPUT, _AS_RSQRT),
    "exponential": Op(
        "compute", _QUARTER, may_discard_dst=True, indirect_operands=_SRC, flow="same"
    ),
    "reciprocal": Op(
        "compute", Rate(8, targets.DOCUMENTED, targets.COST_TABLES), divides=True, flow="same"
    ),
    "memset": Op("compute", _ONE, _AS_IOTA, fills=True, flow="select"),
    "tensor_copy": Op(
        "compute", _ONE, _AS_IOTA, copies=True, indirect_operands=_SRC, ported_inputs=1, flow="same"
    ),
    "tensor_copy_predicated": Op(
        "compute",
        _TWO,
        predicated=True,
        indirect_operands=("predicate",),
        ported_inputs=2,
        flow="select",
    ),
    "tensor_scalar": Op(
        "compute",
        _ONE,
        Rate(3.25, targets.ASSUMED, "Half of tensor_tensor, for one input tile"),
        indirect_operands=_DATA,
        ported_inputs=1,
        flow="same",
    ),
    "tensor_scalar_cumulative": Op("compute", _ONE_INPUT, indirect_operands=_SRC, flow="prefix"),
    "tensor_scalar_reduce": Op(
        "compute", _ONE, may_discard_dst=True, indirect_operands=_DATA, flow="same"
    ),
    "tensor_tensor": Op(
        "compute",
        _TWO,
        Rate(6.5, targets.CALIBRATED, f"{targets.TRNRAND}: a 32-bit add"),
        pairwise=True,
        indirect_operands=("data1",),
        ported_inputs=2,
        packs_bfloat16=(("add",), ("subtract",), ("multiply",)),
        flow="same",
    ),
    "tensor_tensor_scan": Op("compute", _TWO, flow="prefix"),
    "scalar_tensor_tensor": Op(
        "compute", _TWO, ported_inputs=2, packs_bfloat16=(("subtract", "multiply"),), flow="same"
    ),
    "tensor_reduce": Op(
        "compute",
        _ONE,
        _AS_ADD,
        indirect_operands=_DATA,
        packs_bfloat16=(("add",), ("maximum",), ("max",)),
        flow="axes",
    ),
    "tensor_partition_reduce": Op("compute", None, _AS_ADD, flow="column"),
    "bn_stats": Op("compute", _ONE, flow="partition"),
    "bn_aggr": Op(
        "compute", Rate(13 / 3, targets.DOCUMENTED, targets.COST_TABLES), flow="partition"
    ),
    "select_reduce": Op(
        "compute", _TWO_INPUTS, may_discard_dst=True, ported_inputs=2, flow="select"
    ),
    "range_select": Op("compute", _ONE, may_discard_dst=True, flow="select"),
    "affine_select": Op("compute", None, _ONE, tests_pattern=True, flow="select"),
    "iota": Op("compute", None, _ONE),
    "max8": Op("compute", _ONE, flow="partition"),
    "nc_find_index8": Op("compute", _ONE, flow="partition"),
    "nc_match_replace8": Op("compute", _ONE, flow="partition"),
    "topk": Op(
        "compute", None, Rate(4, targets.DOCUMENTED, "nki.isa reference"), sorts_results=True
    ),
    "nc_stream_shuffle": Op("compute", _ONE, shuffles=True, flow="column"),
    "local_gather": Op("compute", None, _AS_ADD, gathers=True),
    "nc_n_gather": Op("compute", None, _AS_ADD, gathers=True, flow="partition"),
    "nonzero_with_count": Op("compute", None, _AS_ADD, flow="paired"),
    "sequence_bounds": Op("compute", None, _AS_ADD, flow="partition"),
    "quantize_mx": Op("compute", _QUARTER, values_per_element=4),
    "dropout": Op("compute", _ONE, flow="same", draws=True),
    "rand2": Op("compute", _QUARTER, flow="same", draws=True),
    "rng": Op("compute", _ONE_INPUT, _AS_IOTA, draws=True),
    "rand_get_state": Op("compute", _ONE_INPUT, _AS_IOTA, draws=True),
    "rand_set_state": Op("compute", _ONE_INPUT, _AS_IOTA, draws=True),
    "set_rng_seed": Op("compute", _ONE_INPUT, _AS_IOTA, draws=True),
    "dma_copy": Op("dma", copies=True, flow="same"),
    "dma_transpose": Op("dma", transposes=True),
    "dma_compute": Op("dma", combines=True, flow="same"),
    "sendrecv": Op("dma", swaps_cores=True, flow="same"),
    "sendrecv_compute": Op("dma", flow="same"),
    "core_barrier": Op("barrier"),
    "register_load": Op("register"),
    "register_move": Op("register"),
    "register_store": Op("register"),
    "scalar_alu": Op("register"),
    "scalar_load": Op("register"),
    "scalar_store": Op("register"),
    "all_reduce": Op("collective", traffic="reduce"),
    "all_gather": Op("collective", traffic="gather"),
    "reduce_scatter": Op("collective", traffic="scatter"),
    "all_to_all": Op("collective", traffic="exchange"),
    "all_gather_v": Op("collective", traffic="gather"),
    "all_gather_v_prepare": Op("register"),
    "all_gather_v_trigger": Op("collective", traffic="gather"),
    "all_to_all_v": Op("collective", traffic="exchange"),
    "all_to_all_v_prepare": Op("register"),
    "all_to_all_v_trigger": Op("collective", traffic="exchange"),
    "collective_permute": Op("collective", traffic="pairs"),
    "collective_permute_implicit": Op("collective", traffic="ring"),
    "collective_permute_implicit_reduce": Op("collective", traffic="ring"),
}

"""What the legacy compiler refuses as a kernel is traced. Rules of the source are in analysis."""

from __future__ import annotations

from typing import NoReturn

from workbench.core.rules import Rule
from workbench.emulator.machine import faults
from workbench.emulator.machine.cores import stop


def invalid(problem: str) -> NoReturn:
    stop(faults.OPERAND, problem)


def not_emulated(problem: str) -> NoReturn:
    stop(faults.NOT_EMULATED, problem, "The legacy compiler may well take it")


# Indexing
ONE_DIMENSIONAL_INDEX = Rule(
    "legacy-one-dimensional-index",
    "wont-compile",
    "A tile is indexed by an `nl.arange` of one dimension",
    "Give the index two, as in nl.arange(n)[:, None]",
)
MIXED_INDEXING = Rule(
    "legacy-mixed-indexing",
    "wont-compile",
    "One subscript holds both a slice and an index tensor",
    "Use slices for every dimension, or nl.arange for every dimension",
)
ASSIGNED_INDEX = Rule(
    "legacy-assigned-index",
    "wont-compile",
    "An element of an index tensor or of a mask is assigned",
    "Make a tile of it with nisa.iota, and assign to that",
)
OUT_OF_BOUNDS = Rule(
    "legacy-out-of-bounds",
    "out-of-bounds",
    "A subscript reaches outside its tensor, where no mask takes it off",
    "Correct the index, or pass a mask such as mask=(index < size)",
)
NOT_A_TILE = Rule(
    "legacy-not-a-tile",
    "wont-compile",
    "An operand's first dimension is not its partition dimension",
    "Pick one block first, as in t[i], and index the partitions along the first axis",
)
INDIRECT_FREE_DIMENSION = Rule(
    "legacy-indirect-free-dimension",
    "wont-compile",
    "A load or a store takes a tile as the index of a free dimension",
    "Let the tile choose the rows, as in t[rows[i_p, 0], i_f]",
)
INDIRECT_OPERAND = Rule(
    "legacy-indirect-operand",
    "wont-compile",
    "A view that a tile indexes is assigned, or passed to a transposing load",
    "Use nl.load or nisa.dma_copy in HBM, and nisa.tensor_copy_dynamic_src or _dst on chip",
)

# Masks and conditions
NOT_AFFINE = Rule(
    "legacy-not-affine",
    "wont-compile",
    "An index or a mask is not affine, or masks are joined by `|`",
    "Compare sums of indices times constants, and join them by &. For the rest use nl.where",
)
RUN_TIME_MASK = Rule(
    "legacy-run-time-mask",
    "wont-compile",
    "A mask depends on a tensor's values",
    "Compare index tensors, or choose by value with nl.where",
)
MASKED_STATISTICS = Rule(
    "legacy-masked-statistics",
    "wont-compile",
    "The mask of `nisa.bn_stats` cuts the axis that it reduces",
    "Slice the operand instead",
)
MASKS_JOINED_BY_AND = Rule(
    "legacy-masks-joined-by-and",
    "wont-compile",
    "Masks are joined by Python's `and` or `or`",
    "Write (a < b) & (c < d)",
)
BRANCH_ON_INDEX = Rule(
    "legacy-branch-on-index",
    "wont-compile",
    "An `if` or a `while` tests an index tensor",
    "Pass the condition as mask= to the calls that depend on it",
)
BRANCH_ON_TENSOR = Rule(
    "legacy-branch-on-tensor",
    "wont-compile",
    "An `if`, `while`, `and`, `or` or `not` tests a tensor",
    "Choose by value with nl.where or &, | and ~. For an optional argument test `is not None`",
)

# Operands
WRONG_MEMORY = Rule(
    "legacy-wrong-memory",
    "invalid-operand",
    "`nl.load` or `nl.store` is given a tile where it needs HBM, or the reverse",
    "Move data on chip by assignment, and within HBM with nisa.dma_copy",
)
PARTITION_BROADCAST = Rule(
    "legacy-partition-broadcast",
    "wont-compile",
    "An operator or an `nisa` call is given one partition against many",
    "Call .broadcast_to(shape) on it, or use a function of nl, which broadcasts",
)
SMALLER_DESTINATION = Rule(
    "legacy-smaller-destination",
    "invalid-operand",
    "A value neither matches its destination's shape nor broadcasts to it",
    "Index the destination so that it has the value's shape",
)
TOO_MANY_DIMENSIONS = Rule(
    "legacy-too-many-dimensions",
    "invalid-operand",
    "`nl.transpose` or `nl.load_transpose2d` is given more than two dimensions",
    "Reshape it to two",
)
ACTIVATION_OPERAND = Rule(
    "legacy-activation-operand",
    "invalid-operand",
    "An activation's scale tile is not float32, or its bias is a tile of integers",
    "Convert it with nl.copy(tile, dtype=nl.float32)",
)
FILLED_HBM = Rule(
    "legacy-filled-hbm",
    "wont-compile",
    "A tensor in HBM is created with an initial value",
    "Create it with nl.ndarray, and write it with nl.store(dst, value=...)",
)

# Loops and launches
SAME_DESTINATION = Rule(
    "legacy-same-destination",
    "wont-compile",
    "Iterations of `affine_range`, or points of a launch grid, write the same place",
    "Index the destination by the counter, create it inside the loop, or use nl.sequential_range",
)
CARRIED_DEPENDENCY = Rule(
    "legacy-carried-dependency",
    "loop-dependency",
    "An iteration of `affine_range`, or a point of a launch grid, reads what another wrote",
    "The compiler may reorder them: use nl.sequential_range",
    runs=True,
)
NESTED_GRID = Rule(
    "legacy-nested-grid",
    "wont-compile",
    "A kernel is launched with a grid from inside another",
    "Call it without brackets, and put the grid on the outer kernel",
)
IMMUTABLE_ARGUMENT = Rule(
    "legacy-immutable-argument",
    "wont-compile",
    "A kernel that returns its outputs also writes to a plain argument",
    "Annotate the parameter as nt.mutable_tensor and return it, or write to a copy",
)
MUTABLE_NOT_RETURNED = Rule(
    "legacy-mutable-not-returned",
    "wont-compile",
    "A kernel writes to an `nt.mutable_tensor` and does not return it",
    "Return it with the other outputs",
)
NO_OUTPUT = Rule(
    "legacy-no-output",
    "wont-compile",
    "A kernel neither returns a tensor nor writes to an argument",
    "Return a tensor in nl.shared_hbm, and check that the loop which stores to it runs",
)
OUTPUT_ON_CHIP = Rule(
    "legacy-output-on-chip",
    "wont-compile",
    "A kernel returns a tile in SBUF or PSUM",
    "Store it to a tensor in nl.shared_hbm, and return that",
)

# Direct allocation
MIXED_ALLOCATION = Rule(
    "legacy-mixed-allocation",
    "wont-compile",
    "A kernel places some tensors itself, and declares others that it leaves to the compiler",
    "Give every tensor an alloc or mod_alloc in SBUF or PSUM, or use force_auto_alloc",
)
FILLED_ALLOCATION = Rule(
    "legacy-filled-allocation",
    "wont-compile",
    "A tensor that the kernel places is created with an initial value",
    "Create it with nl.ndarray, then assign the value",
)
ALLOCATED_SCRATCH = Rule(
    "legacy-allocated-scratch",
    "wont-compile",
    "A kernel that places its tensors declares one in private HBM",
    "Put it in nl.shared_hbm, and return it",
)
ALLOCATED_WITHOUT_BIAS = Rule(
    "legacy-allocated-without-bias",
    "wont-compile",
    "A kernel that places its tensors has an activation without a bias",
    "Call nisa.activation with a (P, 1) tile of zeros as bias",
)
ALLOCATED_TRANSPOSE = Rule(
    "legacy-allocated-transpose",
    "wont-compile",
    "A kernel that places its tensors transposes on the Tensor engine",
    "Call nisa.nc_matmul with an identity matrix of your own",
)

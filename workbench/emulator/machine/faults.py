"""The general kinds of fault. Each finding's message says which operand, and how to mend it."""

from workbench.core.rules import Rule

OPERAND = Rule(
    "unsuitable-operand",
    "invalid-operand",
    "An operand's kind, shape or value is not one that the function takes",
)
OUT_OF_BOUNDS = Rule(
    "access-out-of-bounds",
    "out-of-bounds",
    "A slice, an access pattern or a run-time index leaves its tensor",
    inherent="The access leaves the tensor",
)
UNDEFINED = Rule(
    "undocumented-result",
    "unverified-semantics",
    "The result depends on something that AWS's documents leave open, such as an overflow",
    inherent="These values would differ under another reading of AWS's documents",
    runs=True,
)
UNWRITTEN_REGISTER = Rule(
    "unwritten-register",
    "uninitialized-read",
    "A register is read before anything was put in it",
    inherent="Nothing wrote the register",
    runs=True,
)
VALUES_IN_PYTHON = Rule(
    "values-in-python",
    "wont-compile",
    "The kernel's Python reads a tensor's values, as with `np.asarray`, `int` or `== 0`",
    "Compute with NKI's functions. To choose by a value, use nl.where or nl.if_else",
    inherent="A kernel's Python runs once, before the device has any values",
)
DEADLOCK = Rule(
    "unanswered-wait",
    "deadlock",
    "A core waits at a barrier, `sendrecv` or collective that the others never reach",
    "Every core must reach the same synchronisations in the same order",
    inherent="No core can go on",
)
NOT_EMULATED = Rule(
    "not-emulated",
    "not-emulated",
    "The emulator does not have this, and will not guess",
    inherent="This is a gap in the emulator, not a fault in the kernel",
)
EMULATOR_LIMIT = Rule(
    "emulator-limit",
    "emulator-limit",
    "The run passed its limit on instructions, memory or time in plain Python",
    inherent="The limit is the emulator's, not the device's",
)

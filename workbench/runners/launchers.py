"""The functions of the emulator's `nki` that launch a kernel."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.core.arguments import integer
from workbench.core.platform.capabilities import STANDALONE_LAUNCHERS
from workbench.core.platform.environment import EXEC_VARIABLE, variable
from workbench.core.process.user_code import place_of
from workbench.core.rules import RULES
from workbench.core.values.arrays import PerRank, is_array
from workbench.core.values.nested import map_leaves
from workbench.runners.dispatch import launch, settings_for, unwrap
from workbench.runners.emulate import log_launch
from workbench.runners.jit import jit, simulate, warn_of
from workbench.runners.sdk.runner import warn_of_idle_device

__all__ = [
    "MultiRankExecutionError",
    "execute",
    "jit",
    "multi_rank_execute",
    "multi_rank_simulate",
    "simulate",
]


class MultiRankExecutionError(Exception):
    """AWS's class for ranks that fail on devices. The emulator raises a rank's own error."""

    def __init__(self, rank_failures: dict[int, Exception]) -> None:
        super().__init__(rank_failures)
        self.rank_failures = rank_failures


def execute(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The kernel's output: from the device, as with AWS's, or else from the emulator."""
    runner = "emulator" if variable(EXEC_VARIABLE) else "auto"
    return _launched("nki.execute", kernel, args, kwargs, runner)


def _launched(
    name: str, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any], runner: str
) -> Any:
    run = launch(kernel, args, kwargs, settings_for(kernel, runner))
    if not STANDALONE_LAUNCHERS.in_nki(run.nki_version):
        problem = f"{name} needs {STANDALONE_LAUNCHERS}, and this is {run.nki_version}"
        late = RULES["later-nki"].broken(run, problem, [place_of(unwrap(kernel))])
        run.findings += late
        log_launch(None, late)
    warn_of(run.findings)
    return run.output


def multi_rank_simulate(
    kernel: Callable[..., Any],
    *,
    world_size: int,
    per_rank_inputs: Mapping[int, Any] | Sequence[Any],
) -> list[Any]:
    """Each rank's result, from an `(args, kwargs)` for each. Only arrays' values may differ."""
    ranks = range(integer("world_size", world_size, 1))
    keys = per_rank_inputs if isinstance(per_rank_inputs, Mapping) else range(len(per_rank_inputs))
    if set(keys) != set(ranks):
        raise ValueError(f"per_rank_inputs needs one (args, kwargs) for each of {world_size} ranks")
    signature = inspect.signature(kernel)
    calls = [signature.bind(*per_rank_inputs[r][0], **per_rank_inputs[r][1]) for r in ranks]
    for rank, call in enumerate(calls):
        if _specialization(call) != _specialization(calls[0]):
            problem = "in their parameters, in arrays' shapes and dtypes, and in all other values"
            raise ValueError(f"ranks 0 and {rank} must agree {problem}")
    args = list(map(PerRank, zip(*(call.args for call in calls), strict=True)))
    kwargs = {name: PerRank([call.kwargs[name] for call in calls]) for name in calls[0].kwargs}
    name = "a launcher for several ranks"
    once = functools.partial(_launched, name, kernel, args, kwargs, "emulator")
    return list(once()) if calls[0].arguments else [once() for _ in ranks]


def _specialization(call: inspect.BoundArguments) -> Any:
    return map_leaves(lambda x, _: (x.shape, x.dtype) if is_array(x) else x, call.arguments)


def multi_rank_execute(
    kernel: Callable[..., Any], *, world_size: int, per_rank_inputs: Any
) -> list[Any]:
    """AWS's runs the ranks on devices. This one is `multi_rank_simulate`."""
    warn_of_idle_device(settings_for(kernel, "emulator"), "the SDK's runners run one rank")
    return multi_rank_simulate(kernel, world_size=world_size, per_rank_inputs=per_rank_inputs)

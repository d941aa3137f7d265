"""Draws from the random stream. Value i depends only on the generator, seed, stream and i."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.arguments import integer
from workbench.core.platform.environment import max_instructions
from workbench.emulator.frontends.table import front_end_for
from workbench.emulator.machine.execution import execute, new_trace
from workbench.kernels.rng import draws
from workbench.kernels.rng.philox import STREAM_ROUNDS
from workbench.kernels.rng.tiles import LEAST_ROUNDS
from workbench.operations.launching import KernelCall, expect_within_limit, run_operation
from workbench.operations.random import planning, reference, states
from workbench.runners.dispatch import operation, unwrap
from workbench.runners.emulate import Settings
from workbench.runners.run import Run

MAX_VALUES = 2**30
_MAX_TILE_WIDTH = 2560
_MOST_STEPS_IN_A_TILE = 20_000
_STATES = {"philox": states.philox_state, "threefry": states.threefry_state}
_USE_GENERATOR = (
    "For NumPy's arguments, and for successive draws that are independent, use "
    "wb.random.Generator(seed), as in Generator(42).normal(0, 1, 1000)"
)


def _distribution(name: str, dtype: type, summary: str) -> Callable[..., Run]:
    def draw(
        n: int,
        *,
        seed: int | None = None,
        stream: int = 0,
        offset: int = 0,
        rounds: int = 10,
        generator: str = "philox",
        method: str = "auto",
        tile_width: int | None = None,
        settings: Settings,
    ) -> Run:
        """

        Gives values `offset` to `offset + n - 1` of the stream `(seed, stream)`, both in
        [0, 2^64). `generator` is "philox", of 7 to 10 `rounds`, or "threefry". `method` and
        `tile_width` change how the kernel works, and never what it returns.

        Only an estimate may leave `seed` out. Draws of one seed and stream are made from the same
        words. For successive draws that are independent, use `wb.random.Generator`.
        """
        n = integer("n", n, 0, MAX_VALUES)
        if seed is None and settings.computes:
            raise TypeError(f"wb.random.{name} needs seed=. {_USE_GENERATOR}")
        place = states.checked_place(0 if seed is None else seed, stream, offset)
        offset = place[2]
        if offset + n > states.STREAM_LENGTH:
            raise ValueError(f"offset + n is {offset + n}, but a stream ends after 2^66 values")
        chosen = planning.generator_method(generator, method, settings.target)
        rounds = integer("rounds", rounds, LEAST_ROUNDS, STREAM_ROUNDS)
        if generator != "philox" and rounds != STREAM_ROUNDS:
            raise ValueError("rounds is for Philox: Threefry's stream always takes 20")
        widest = planning.TILE_WIDTH
        if tile_width is not None:
            widest = integer("tile_width", tile_width, 1, _MAX_TILE_WIDTH)

        def plan() -> KernelCall:
            first, skip = divmod(offset, 4)
            # Room for three skipped values keeps the kernel's shapes the same for every offset.
            # It is not worth another tile, which a power of two would need.
            roomy = planning.plan_tiles((n + 6) // 4, widest, settings.lnc)
            tight = planning.plan_tiles((skip + n + 3) // 4, widest, settings.lnc)
            tiles, width = tight if tight[0] < roomy[0] else roomy
            state = _STATES[generator](*place[:2], first)

            def arguments(tiles: int) -> tuple[Any, ...]:
                return state, tiles, width, name, np.dtype(dtype).name, chosen, rounds

            what = f"a draw of {n:,} values"
            refuse_too_many_tiles(what, draws.draw, arguments, tiles, settings)
            return KernelCall(draws.draw, arguments(tiles), lambda out: out.ravel()[skip:][:n])

        def by_numpy() -> np.ndarray:
            return reference.draw(name, generator, n, *place, rounds)

        advice = planning.conservative_advice(generator, chosen)
        return run_operation(name, settings, plan, by_numpy, advice, is_empty=n == 0)

    draw.__name__ = draw.__qualname__ = name
    draw.__doc__ = f"{summary}{draw.__doc__}"
    signature = inspect.signature(draw)

    @functools.wraps(draw)
    def refusing_numpys_arguments(*args: Any, **kwargs: Any) -> Run:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            form = f"wb.random.{name}(n, *, seed, stream=0, offset=0, ...)"
            raise TypeError(f"{form}: {error}. {_USE_GENERATOR}") from None
        return draw(*args, **kwargs)

    return operation(refusing_numpys_arguments)


bits = _distribution("bits", np.uint32, "`n` random uint32 words.")
uniform = _distribution("uniform", np.float32, "`n` float32 values, uniform in [0, 1).")
normal = _distribution("normal", np.float32, "`n` standard normal float32 values.")


def refuse_too_many_tiles(
    what: str,
    kernel: Any,
    arguments: Callable[[int], tuple[Any, ...]],
    tiles: int,
    settings: Settings,
) -> None:
    """Before anything is computed. `arguments` gives the kernel's for a number of tiles."""
    turns = tiles // settings.lnc
    may_pass = tiles * _MOST_STEPS_IN_A_TILE > max_instructions()
    if settings.runner == "emulator" and settings.computes and turns > 2 and may_pass:
        one, two = (_steps(kernel, arguments(count * settings.lnc), settings) for count in (1, 2))
        expect_within_limit(what, one + (turns - 1) * (two - one))


def _steps(kernel: Any, args: tuple[Any, ...], settings: Settings) -> int:
    """Not through a runner, as this is no launch of the user's for a strict run to hear of."""
    function = unwrap(kernel)
    shapes_only = replace(settings, computes=False)
    trace = new_trace(function, shapes_only)
    execute(function, args, {}, shapes_only, trace, front_end_for(settings.nki_version))
    return len(trace) + len(trace.buffers)

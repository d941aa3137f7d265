"""Runs a kernel's Python on the emulated cores, once."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from types import TracebackType
from typing import Any

from workbench.core.findings import KernelError
from workbench.core.platform.environment import Settings, compiler_flags
from workbench.core.process.frames import AUTHOR_OF, OUR_HOST
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.process.user_code import kernel_name, place_of
from workbench.core.trace import Trace
from workbench.core.values.nested import Written, leaves, map_leaves, refuse_gradients, write_back
from workbench.emulator.machine.calls.recorded_operands import kept
from workbench.emulator.machine.cores.faults import NOT_EMULATED
from workbench.emulator.machine.cores.front_end import FrontEnd
from workbench.emulator.machine.cores.running import Core, Machine
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.machine.replay import Inputs, Pass, Program
from workbench.emulator.machine.watchdog import watched


def new_trace(function: Callable[..., Any], settings: Settings) -> Trace:
    file, line = place_of(function)
    return Trace(
        kernel=kernel_name(function),
        target=settings.target.name,
        lnc=settings.lnc,
        nki_version=settings.nki_version,
        file=file,
        line=line,
        compiler_flags=compiler_flags(),
    )


@old_objects_unscanned
def execute(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    settings: Settings,
    trace: Trace,
    front_end: FrontEnd,
    on_results: Callable[[list[Tensor]], None] | None = None,
) -> Any:
    """Return the kernel's output. `trace` is filled as it runs, so a failure leaves a part.

    `on_results` gets the returned tensors, then the arguments that were written, while the
    caller's arrays still hold their old values.
    """
    names = _positional_names(function, args, kwargs)
    program = trace.program = Program(settings, front_end, names)
    first = last = Pass(program, trace, (args, kwargs))

    def call(core: Core, own_args: list[Any], own_kwargs: dict[str, Any]) -> Any:
        program.inputs[core.rank] = [t._region.buffer for t, _ in first.hosts[core.rank].inputs]
        core.steps = program.steps[core.rank, core.index]
        result = front_end.call(function, own_args, own_kwargs)
        if core.open_body is not None:
            problem = "a device loop is left by `break` or `return`, which the device cannot do"
            raise NOT_EMULATED.fatal(problem, core.open_body.loop.stack)
        if core.index == 0:
            returned = [leaf for _, leaf in leaves(result) if isinstance(leaf, Tensor)]
            program.results[core.rank] = kept(returned, core)
        return result

    try:
        results = watched(first.machine, lambda: first.run(call))
        if first.machine.undecided or first.machine.computes != settings.computes:
            last, results = _finished_by_replay(first, results, (args, kwargs))
        hosts = last.hosts
        outputs = [host.to_host(result) for host, result in zip(hosts, results, strict=True)]
        written = [pair for host in hosts for pair in host.written()]
        if on_results is not None:
            on_results([*(t for host in hosts for t in host.returned), *(t for _, t in written)])
        # Done last, so that a kernel which fails leaves its inputs as they were.
        write_back([Written(tensor.name, given, tensor._elements()) for given, tensor in written])
        refuse_gradients(trace.kernel, (args, kwargs), (outputs, [given for given, _ in written]))
    except Exception as error:
        error.__traceback__ = _users_frames(error)
        raise
    finally:
        _keep_sources(first.machine)
    return outputs if first.has_ranks else outputs[0]


def _finished_by_replay(first: Pass, results: list[Any], inputs: Inputs) -> tuple[Pass, list[Any]]:
    """For a first pass that went on without values: the trace is made again, with them."""
    trace = first.machine.trace
    trace.instructions, trace.buffers, trace.loops = [], [], []
    again = Pass(trace.program, trace, inputs)
    try:
        tensors = chain.from_iterable(again.perform(first.machine.undecided))
    finally:
        # What the first pass noted of a step that it only recorded, the step has noted again.
        on_steps = {note for instruction in trace for note in instruction.notes}
        trace.notes = [note for note in dict.fromkeys(trace.notes) if note not in on_steps]
    return again, map_leaves(lambda v, _: next(tensors) if isinstance(v, Tensor) else v, results)


def _users_frames(error: Exception) -> TracebackType | None:
    """The traceback from the kernel on. A finding's ends there too: ours add nothing to it."""
    frames, link = [], error.__traceback__
    while link is not None:
        frames.append(link)
        link = link.tb_next
    theirs = [f for f in frames if AUTHOR_OF[f.tb_frame.f_code.co_filename] != OUR_HOST]
    if not theirs:
        return error.__traceback__
    if isinstance(error, KernelError):
        # Stopped at a loop's jump, a frame may have no line, which IPython cannot show.
        theirs = [f for f in theirs if f.tb_lineno]
        if not theirs:
            return None
        theirs[-1].tb_next = None
    return theirs[0]


def _positional_names(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[str]:
    signature = inspect.signature(function)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{getattr(function, '__name__', 'kernel')}{signature}: {error}") from None
    names = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}[{at}]" for at in range(len(args))]
        names.append(parameter.name)
    return names[: len(args)]


def _keep_sources(machine: Machine) -> None:
    trace = machine.trace
    files = {trace.file, *(file for stack in machine.stacks for file, _ in stack)}
    for file in sorted(files):
        linecache.checkcache(file)
        trace.sources[file] = "".join(linecache.getlines(file))

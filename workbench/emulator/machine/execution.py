"""Runs a kernel's Python on the emulated cores, once."""

import inspect
import linecache
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from types import FrameType, TracebackType
from typing import Any, TypeVar

from workbench.core.findings import KernelError
from workbench.core.platform.environment import (
    MAX_PYTHON_SECONDS_VARIABLE,
    Settings,
    compiler_flags,
)
from workbench.core.process.frames import AUTHOR_OF, OUR_HOST
from workbench.core.process.temporary_settings import call_between, old_objects_unscanned
from workbench.core.process.user_code import kernel_name, place_of
from workbench.core.rules import RULES
from workbench.core.trace import Trace
from workbench.core.values.nested import Written, leaves, map_leaves, refuse_gradients, write_back
from workbench.emulator.machine.call import kept
from workbench.emulator.machine.control_flow import unrun_bodies
from workbench.emulator.machine.cores import Core, FrontEnd, Machine, inside_kernel
from workbench.emulator.machine.memory import Tensor
from workbench.emulator.machine.replay import Inputs, Pass, Program

R = TypeVar("R")

_TICK_SECONDS = 0.1  # of CPU time, so waiting at a breakpoint does not count


@dataclass
class _Watch:
    machine: Machine
    steps: int = 0
    stalled_seconds: float = 0.0
    clock: float = field(default_factory=time.thread_time)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        earlier, self.clock = self.clock, time.thread_time()
        if self.steps != self.machine.steps:
            self.steps, self.stalled_seconds = self.machine.steps, 0.0
            return
        # One long NumPy call, as in a large instruction, holds the ticks up and counts as one.
        self.stalled_seconds += min(self.clock - earlier, _TICK_SECONDS)
        limit = self.machine.settings.max_python_seconds
        if self.stalled_seconds >= limit and inside_kernel():
            message = (
                f"Python has run for {limit:,} s without an instruction or an allocation. If a "
                f"loop here is meant to take that long, raise {MAX_PYTHON_SECONDS_VARIABLE}"
            )
            place = _kernel_line(self.machine.trace, frame)
            raise RULES["emulator-limit"].fatal(message, [place])


def _kernel_line(trace: Trace, frame: FrameType | None) -> tuple[str, int]:
    """A tick can come inside a library, or at a loop's jump, which may have no line of its own."""
    while frame is not None and frame.f_code.co_filename != trace.file:
        frame = frame.f_back
    if frame is None:
        return trace.file, trace.line
    lines = [line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti]
    return trace.file, lines[-1] if lines else trace.line


def watched(machine: Machine, work: Callable[[], R]) -> R:
    """Python handles signals on the main thread only, and a program's own handler is kept."""
    if (
        not hasattr(signal, "setitimer")
        or threading.current_thread() is not threading.main_thread()
    ):
        return work()
    outer = signal.getsignal(signal.SIGVTALRM)  # ours, where a kernel launches another
    if outer != signal.SIG_DFL and not isinstance(outer, _Watch):
        return work()

    def start() -> None:
        signal.signal(signal.SIGVTALRM, _Watch(machine))
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)

    def stop() -> None:
        if outer == signal.SIG_DFL:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            # This discards a tick still on its way, which by default would end the process.
            signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        signal.signal(signal.SIGVTALRM, outer)

    return call_between(start, work, stop)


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
    names = positional_names(function, args, kwargs)
    program = trace.program = Program(settings, front_end, names)
    first = last = Pass(program, trace, (args, kwargs))

    def call(core: Core, own_args: list[Any], own_kwargs: dict[str, Any]) -> Any:
        program.inputs[core.rank] = [t._region.buffer for t, _ in first.hosts[core.rank].inputs]
        core.steps = program.steps[core.rank, core.index]
        result = front_end.call(function, own_args, own_kwargs)
        if core.open_body is not None:
            problem = "a device loop is left by `break` or `return`, which the device cannot do"
            raise RULES["not-emulated"].fatal(problem, core.open_body.loop.stack)
        if core.index == 0:
            returned = [leaf for _, leaf in leaves(result) if isinstance(leaf, Tensor)]
            program.results[core.rank] = kept(returned, core)
        return result

    try:
        results = watched(first.machine, lambda: first.run(call))
        if first.machine.undecided or first.machine.computes != settings.computes:
            last, results = _finished_by_replay(first, results, (args, kwargs))
        trace.notes += unrun_bodies(first.machine)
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


def positional_names(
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

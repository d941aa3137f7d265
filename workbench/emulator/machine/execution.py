"""Runs one kernel on the emulated cores."""

from __future__ import annotations

import inspect
import linecache
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from workbench.core.findings import KernelError
from workbench.core.platform.environment import compiler_flags
from workbench.core.process.frames import AUTHOR_OF, OUR_HOST
from workbench.core.process.temporary_settings import old_objects_unscanned
from workbench.core.process.user_code import kernel_name, place_of
from workbench.core.trace import Trace
from workbench.core.values.arrays import PerRank
from workbench.core.values.gradients import refuse_gradients
from workbench.core.values.write_back import Written, write_back
from workbench.emulator.machine.cores.front_end import FrontEnd
from workbench.emulator.machine.cores.options import Options
from workbench.emulator.machine.cores.running import Core, Machine
from workbench.emulator.machine.host_values import HostValues
from workbench.emulator.machine.memory.tensor import Tensor
from workbench.emulator.machine.watchdog import watched


def new_trace(function: Callable[..., Any], options: Options) -> Trace:
    file, line = place_of(function)
    return Trace(
        kernel=kernel_name(function),
        target=options.target.name,
        lnc=options.lnc,
        nki_version=options.nki_version,
        file=file,
        line=line,
        compiler_flags=compiler_flags(),
    )


@old_objects_unscanned
def execute(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    trace: Trace,
    front_end: FrontEnd,
    on_results: Callable[[list[Tensor]], None] | None = None,
) -> Any:
    """Return the kernel's output. `trace` is filled as it runs, so a failure leaves a part.

    `on_results` gets the returned tensors, then the arguments that were written, while the
    caller's arrays still hold their old values.
    """
    names = _positional_names(function, args, kwargs)
    counts = {len(value) for value in (*args, *kwargs.values()) if isinstance(value, PerRank)}
    if len(counts) > 1 or 0 in counts:
        raise ValueError(f"PerRank arguments need one length of at least 1, not {sorted(counts)}")
    trace.ranks = max(counts, default=1)
    machine = Machine(options, trace, front_end)
    hosts = [HostValues(machine.core(rank, 0)) for rank in range(trace.ranks)]

    def program(core: Core) -> Any:
        host = hosts[core.rank]
        own_args = [host.to_device(value, name) for name, value in zip(names, args, strict=True)]
        own_kwargs = {name: host.to_device(value, name) for name, value in kwargs.items()}
        if core.index == 0:
            host.share_memory()
        return front_end.call(function, own_args, own_kwargs)

    try:
        results = watched(machine, lambda: machine.run(program))
        outputs = [host.to_host(results[rank * options.lnc]) for rank, host in enumerate(hosts)]
        if on_results is not None:
            returned = [tensor for host in hosts for tensor in host.returned]
            on_results(returned + [tensor for host in hosts for _, tensor in host.written()])
        # Done last, so that a kernel which fails leaves its inputs as they were.
        written = [pair for host in hosts for pair in host.written()]
        write_back([Written(tensor.name, given, tensor._elements()) for given, tensor in written])
        refuse_gradients(trace.kernel, (args, kwargs), (outputs, [pair[0] for pair in written]))
    except Exception as error:
        error.__traceback__ = _users_frames(error)
        raise
    finally:
        _keep_sources(machine)
        # These refer back to the machine; clearing them frees the tensors without the collector.
        machine.shared.clear()
        machine.meetings.clear()
        for core in machine.cores:
            core.state.clear()
    return outputs if counts else outputs[0]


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

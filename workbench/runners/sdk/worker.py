"""The worker process: rebuilds each launch from its job folder, and runs it with AWS's `nki`.

This file runs as a script in the SDK's environment, whose Python may be as old as 3.8. It
imports only the standard library, NumPy and the SDK.
"""

from __future__ import annotations
import __future__

import contextlib
import fcntl
import functools
import importlib
import inspect
import io
import json
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np

JOB, RESULT, STAGE, LOG, NEFF = "job", "result", "stage.txt", "full.log", "kernel.neff"
PROTOCOL = 4  # of pickle, which each Python here has
WAITING = "waiting for a free NeuronCore"
NO_RUNTIME = "WORKBENCH_NO_RUNTIME"  # the SDK then stops after compiling, even on a device
POLL_SECONDS = 0.25
_ALIASED = ".must_alias_input"  # ends the NEFF's name for an input that the kernel writes
_STAGES = {
    "simulator": b"simulating",
    "hardware": b"compiling and running",
    "compiler": b"compiling",
}

_imported: dict[str, int] = {}  # the files that this launch has executed, with their last change


class Writer(pickle.Pickler):
    """An array goes to a file of raw bytes, which any version of NumPy reads, in any dtype."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.stream, self.folder, self.prefix = io.BytesIO(), folder, prefix
        self.arrays: dict[str, Any] = {}  # as they were given, by file name
        super().__init__(self.stream, PROTOCOL)

    def dumps(self, value: Any) -> bytes:
        """All that was written, up to this."""
        self.dump(value)
        return self.stream.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if callable(value):  # which rebuilds the rest
            return NotImplemented
        if isinstance(value, tuple):
            return tuple, (list(value),)
        if not hasattr(value, "__array__"):
            raise TypeError(f"a kernel must return tensors, not {type(value).__name__}")
        return self.of_array(value, np.asarray(value))

    def of_array(self, value: Any, array: np.ndarray) -> Any:
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be sent to the SDK")
        file = f"{self.prefix}_{len(self.arrays)}.bin"
        self.arrays[file] = value
        array.astype(array.dtype.newbyteorder("="), copy=False).tofile(self.folder / file)
        dtype = array.dtype.str if array.dtype.type is np.void else array.dtype.name
        return Reader.array, (file, dtype, array.shape, isinstance(value, np.generic))


class Reader(pickle.Unpickler):
    """Its methods rebuild arrays and code. `nki` is the package whose `jit` marks helpers."""

    def __init__(self, folder: Path, data: bytes, nki: str = "nki") -> None:
        super().__init__(io.BytesIO(data))
        self.folder, self._nki = folder, nki
        self.arrays: dict[str, np.ndarray] = {}

    def find_class(self, module: str, name: str) -> Any:
        owner, _, method = name.rpartition(".")
        return getattr(self, method) if owner == "Reader" else super().find_class(module, name)

    def link(self) -> Any:
        """Names that only a body uses come after it, so definitions may refer to each other."""
        while isinstance(item := self.load(), tuple):
            owner, name, value = item
            setattr(sys.modules[owner] if isinstance(owner, str) else owner, name, value)
        return item

    def array(self, file: str, dtype: str, shape: tuple[int, ...], is_scalar: bool) -> Any:
        raw = np.fromfile(self.folder / file, np.uint8)
        array = self.arrays[file] = raw.view(self.dtype(dtype)).reshape(shape)
        return array[()] if is_scalar else array

    def dtype(self, name: str) -> np.dtype[Any]:
        try:
            return np.dtype(name)
        except TypeError:
            return np.dtype(self.imported("ml_dtypes", name))

    def definition(self, home: str, name: str, early: dict[str, Any]) -> Any:
        """Each is a module of its own, in a real file. Without a name, it is that module."""
        module = sys.modules[home] = ModuleType(home)
        if name:
            vars(module).update(early, __file__=str(file := self.folder / f"{home}.py"))
            lazy_annotations = __future__.annotations.compiler_flag
            exec(compile(file.read_text("utf-8"), file, "exec", lazy_annotations), vars(module))
        return vars(module).get(name, module)

    def imported(self, module: str, path: str) -> Any:
        found = importlib.import_module(self._nki if module == "nki" else module)
        return functools.reduce(getattr, path.split("."), found) if path else found

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        if function is getattr and isinstance(args[0], ModuleType) and not hasattr(*args):
            return importlib.import_module(f"{args[0].__name__}.{args[1]}")
        return function(*args, **kwargs)


class Core:
    """A claim to one NeuronCore, among all of this user's processes. It ends with its process."""

    def __init__(self, folder: str) -> None:
        self._wanted = Path(folder, "wanted")
        self.claim: IO[str] | None = None

    def take(self, cores: int) -> bool:
        """If all are taken, ask their idle holders to let go."""
        self._wanted.parent.mkdir(0o700, exist_ok=True)
        for number in range(cores):
            claim = self._wanted.with_name(str(number)).open("a")
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.claim = claim
                return True
            claim.close()
        self._wanted.touch()
        return False

    def is_wanted(self) -> bool:
        wanted = self._wanted
        return wanted.exists() and time.time() - wanted.stat().st_mtime < 2 * POLL_SECONDS

    def release(self) -> None:
        if self.claim:
            self.claim.close()
        self.claim = None


def _run_job(folder: Path, job: dict[str, Any], core: Core) -> dict[str, Any]:
    sys.path.extend(entry for entry in job["import_path"] if entry not in sys.path)
    nki = importlib.import_module("neuronxcc.nki" if job["legacy"] else "nki")
    if not getattr(nki, "__file__", None):
        raise ImportError(f"`import {nki.__name__}` gave the workbench's emulator, not AWS's")
    for name in job["modules"]:
        with contextlib.suppress(ImportError):  # the code may have meant another attribute
            importlib.import_module(name)
    reader = Reader(folder, job["bundle"], nki.__name__)
    function, args, kwargs, options = reader.link()
    simulated, binary = job["mode"] == "simulator", job["binary"]
    if job["legacy"]:
        call = _legacy_call(nki, function, job["grid"], options, simulated)
    else:
        kernel = nki.jit(function, **options)[job["lnc"]]
        call = nki.simulate(kernel) if simulated else kernel

    while job["cores"] and not core.claim and not core.take(job["cores"]):
        _publish(folder / STAGE, WAITING.encode())
        time.sleep(POLL_SECONDS)
    _publish(folder / STAGE, b"running" if binary else _STAGES[job["mode"]])
    files = {id(array): file for file, array in reader.arrays.items()}
    given = inspect.signature(function).bind_partial(*args, **kwargs).arguments
    inputs = {name: files[id(value)] for name, value in given.items() if id(value) in files}
    printed, writer = io.StringIO(), Writer(folder, "output")
    start_ns = time.time_ns()
    if binary:
        outputs = _execute(folder / NEFF, {name: given[name] for name in inputs})[1]
        for file, name in binary["names"].items():
            (folder / file).write_bytes(outputs[name])
    else:
        with contextlib.redirect_stdout(printed if simulated else sys.stdout):
            output = call(*args, **kwargs)
    call_ns = time.time_ns() - start_ns

    changed = {f: a for f, a in reader.arrays.items() if a.tobytes() != (folder / f).read_bytes()}
    if not binary:
        names = {name + _ALIASED * (file in changed): file for name, file in inputs.items()}
        binary = {"output": writer.dumps(output), "inputs": names}
        if job["reusable"]:
            binary.update(_wiring(inputs, reader, writer))
    return {
        "binary": binary,
        "changed": Writer(folder, "output_changed").dumps(changed),
        "printed": printed.getvalue(),
        "start_ns": start_ns,
        "call_ns": call_ns,
    }


def find_neff(folder: Path) -> Path | None:
    """The compiled kernel, once the compiler has written it."""
    found = [*folder.rglob(NEFF), *sorted(folder.rglob("*.neff"))]
    return next((file for file in found if file.stat().st_size), None)


def _execute(neff: Any, arrays: dict[str, np.ndarray]) -> tuple[list[str], dict[str, bytes]]:
    """Run a compiled kernel on arrays named by parameter. Gives its inputs' names, and outputs."""
    nrtpy = importlib.import_module("nrtpy")
    model, tensor = nrtpy.NrtpyModel.load_from_neff(str(neff)), nrtpy.NrtpyTensor.from_numpy
    inputs = {name: tensor(arrays[name.split(".")[0]], name) for name in model.input_tensors_info}
    aliased = {name.split(".")[0]: inputs[name] for name in inputs if name.endswith(_ALIASED)}
    if aliased:
        infos = model.output_tensors_info
        fresh = {name: tensor(np.zeros(infos[name].size, np.uint8), name) for name in infos}
        model(inputs, outputs := {**fresh, **aliased})
    else:
        outputs = model(inputs)
    for name, written in aliased.items():
        arrays[name][...] = written.numpy().view(arrays[name].dtype)
    return list(inputs), {name: output.numpy().tobytes() for name, output in outputs.items()}


def _wiring(inputs: dict[str, str], reader: Reader, writer: Writer) -> dict[str, Any]:
    """Which of the NEFF's outputs is each returned array. Nothing documents their names, so the
    NEFF runs again, and is of no use unless it gives exactly what the SDK's own call gave."""
    after = {name: reader.arrays[file] for name, file in inputs.items()}
    arrays = {n: reader.array(inputs[n], a.dtype.name, a.shape, False) for n, a in after.items()}
    try:
        names, outputs = _execute(find_neff(Path(os.environ["NKI_ARTIFACTS_DIR"])), arrays)
    except Exception as error:
        print(f"INFO the NEFF cannot be run by itself, so it is not kept: {error!r}")
        return {}
    twins = {
        file: [name for name, data in outputs.items() if data == np.asarray(array).tobytes()]
        for file, array in writer.arrays.items()
    }
    takes_all = {name.split(".")[0] for name in names} == set(inputs)
    writes_alike = all(arrays[name].tobytes() == after[name].tobytes() for name in inputs)
    paired = {file: found[0] for file, found in twins.items() if len(found) == 1}
    if not (takes_all and writes_alike and len(set(paired.values())) == len(twins)):
        return {}
    return {"inputs": {name: inputs[name.split(".")[0]] for name in names}, "names": paired}


def _legacy_call(
    nki: ModuleType, function: Callable[..., Any], grid: list[Any], options: Any, simulated: bool
) -> Callable[..., Any]:
    """Each axis of `grid` is a list of factors: a size, and whether it is spread over cores."""
    nl = importlib.import_module("neuronxcc.nki.language")
    axes = [[nl.nc(size) if on_cores else size for size, on_cores in axis] for axis in grid]
    sizes = tuple(axis[0] if len(axis) == 1 else nl.spmd_dim(*axis) for axis in axes)
    launcher = nki.jit if simulated else functools.partial(nki.baremetal, save_neff_name=NEFF)
    kernel = launcher(function, **options)
    kernel = kernel[sizes] if sizes else kernel
    return functools.partial(nki.simulate_kernel, kernel) if simulated else kernel


def _publish(file: Path, data: bytes) -> None:
    """The parent sees all of it or none of it."""
    draft = file.with_suffix(".part")
    draft.write_bytes(data)
    draft.replace(file)


def _requests() -> queue.Queue[Path]:
    """The parent names job folders on our input. If it is killed, we must not go on."""
    lifeline = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    folders: queue.Queue[Path] = queue.Queue()

    def listen() -> None:
        for line in lifeline:
            folders.put(Path(json.loads(line)))
        os.killpg(os.getpid(), signal.SIGKILL)  # with the compiler, if that is running

    threading.Thread(target=listen, daemon=True).start()
    return folders


def _serve(folder: Path, core: Core) -> None:
    os.chdir(folder)
    _publish(folder / STAGE, b"loading the kernel")
    with (folder / LOG).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    job, had_core = pickle.loads((folder / JOB).read_bytes()), bool(core.claim)
    try:
        result = _run_job(folder, job, core)
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    for name in [name for name in sys.modules if name.startswith("shipped_")]:
        del sys.modules[name]
    result.update(had_core=had_core, has_core=bool(core.claim), imported=_imported.copy())
    _imported.clear()
    _publish(folder / RESULT, pickle.dumps(result, PROTOCOL))


def _note_import(event: str, details: tuple[Any, ...]) -> None:
    if event == "exec" and os.path.isfile(file := getattr(details[0], "co_filename", "")):
        _imported[file] = os.stat(file).st_ctime_ns


def main(core: Core, idle_seconds: float) -> None:
    own_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != own_folder]
    sys.addaudithook(_note_import)
    folders, last_used = _requests(), time.monotonic()
    while True:
        with contextlib.suppress(queue.Empty):
            _serve(folders.get(timeout=POLL_SECONDS), core)
            last_used = time.monotonic()
            continue
        if core.claim and (core.is_wanted() or time.monotonic() - last_used > idle_seconds):
            if not hasattr(sys.modules.get("nrtpy"), "reset"):
                os.dup(core.claim.fileno())  # so that the claim lasts as long as the process
                return  # up to NKI 0.6, only that process's end closes the runtime
            sys.modules["nrtpy"].reset()
            core.release()


if __name__ == "__main__":
    if os.environ.get(NO_RUNTIME):
        sys.modules["nrtpy"] = None  # type: ignore[assignment]
    main(Core(sys.argv[1]), float(sys.argv[2]))

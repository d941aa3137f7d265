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

JOB, RESULT, STAGE, LOG, NEFF = "job.json", "result.json", "stage.txt", "full.log", "kernel.neff"
WAITING = "waiting for a free NeuronCore"
POLL_SECONDS = 0.25
_ALIASED = ".must_alias_input"  # ends the NEFF's name for an input that the kernel writes
_STAGES = {"simulator": "simulating", "hardware": "compiling and running", "compiler": "compiling"}

_imported: dict[str, int] = {}  # the files that this launch has executed, with their last change

SEQUENCES = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
SPANS = {"slice": slice, "range": range}


class Encoder:
    """Writes values as JSON. An array goes to a file of raw bytes, which keeps any dtype."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self.folder = folder
        self.prefix = prefix
        self.arrays: dict[str, np.ndarray] = {}  # by file name

    def encode(self, value: Any) -> Any:
        kind = type(value).__name__
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, np.generic):
            return ["scalar", self._array(np.asarray(value))]
        if isinstance(value, np.dtype):
            return ["dtype", value.name]
        if type(value) in SEQUENCES.values():
            return [kind, *map(self.encode, value)]
        if type(value) in SPANS.values():
            return [kind, *map(self.encode, (value.start, value.stop, value.step))]
        if isinstance(value, dict):
            return ["dict", *([self.encode(k), self.encode(v)] for k, v in value.items())]
        return self.encode_other(value)

    def encode_other(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return self.encode(tuple(value))
        if hasattr(value, "__array__"):
            return self._array(np.asarray(value))
        raise TypeError(f"a kernel must return tensors, not {type(value).__name__}")

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be sent to the SDK")
        file = next((name for name, seen in self.arrays.items() if seen is array), None)
        if file is None:
            file = f"{self.prefix}_{len(self.arrays)}.bin"
            self.arrays[file] = array
            array.astype(array.dtype.newbyteorder("="), copy=False).tofile(self.folder / file)
        untyped = array.dtype.type is np.void
        return ["array", file, array.dtype.str if untyped else array.dtype.name, array.shape]


class Decoder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.arrays: dict[str, np.ndarray] = {}

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = node
        if kind in SEQUENCES:
            return SEQUENCES[kind](map(self.decode, parts))
        if kind in SPANS:
            return SPANS[kind](*map(self.decode, parts))
        return getattr(self, f"_{kind}")(*parts)

    def _array(self, file: str, dtype: str, shape: list[int]) -> np.ndarray:
        if file not in self.arrays:
            raw = np.fromfile(self.folder / file, np.uint8)
            self.arrays[file] = raw.view(self._dtype(dtype)).reshape(shape)
        return self.arrays[file]

    def _scalar(self, array: Any) -> Any:
        return self.decode(array)[()]

    def _dtype(self, name: str) -> np.dtype[Any]:
        try:
            return np.dtype(name)
        except TypeError:
            return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))

    def _dict(self, *items: Any) -> dict[Any, Any]:
        return {self.decode(key): self.decode(value) for key, value in items}


class Linker(Decoder):
    """Also rebuilds code. Each definition is a module of its own, in a real file."""

    def __init__(self, folder: Path, definitions: list[dict[str, Any]], nki: str = "nki") -> None:
        """`nki` is the package whose `jit` marks the kernel's helpers."""
        super().__init__(folder)
        self._nki = nki
        self._definitions = definitions
        self._built: dict[int, Any] = {}
        self._unlinked: list[tuple[Any, dict[str, Any]]] = []

    def link(self, node: Any) -> Any:
        """Names that only a body uses are bound last, so definitions may refer to each other."""
        value = self.decode(node)
        while self._unlinked:
            self._bind(*self._unlinked.pop())
        return value

    def _bind(self, owner: Any, names: dict[str, Any]) -> None:
        for name, node in names.items():
            setattr(owner, name, self.decode(node))

    def _definition(self, number: int) -> Any:
        if number not in self._built:
            definition = self._definitions[number]
            module = sys.modules[definition["module"]] = ModuleType(definition["module"])
            self._bind(module, definition["early"])
            if definition["name"]:
                module.__file__ = str(self.folder / f"{module.__name__}.py")
                source = Path(module.__file__).read_text(encoding="utf-8")
                lazy_annotations = __future__.annotations.compiler_flag
                exec(compile(source, module.__file__, "exec", lazy_annotations), vars(module))
            self._built[number] = vars(module).get(definition["name"], module)
            self._unlinked.append((self._built[number], definition["members"]))
            self._unlinked.append((module, definition["late"]))
        return self._built[number]

    def _import(self, module: str, path: str) -> Any:
        found = importlib.import_module(self._nki if module == "nki" else module)
        return functools.reduce(getattr, path.split("."), found) if path else found

    def _member(self, node: Any, name: str) -> Any:
        if isinstance(owner := self.decode(node), ModuleType) and not hasattr(owner, name):
            return importlib.import_module(f"{owner.__name__}.{name}")
        return getattr(owner, name)

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self.decode(function)(*self.decode(args), **self.decode(kwargs))

    def _instance(self, kind: Any, fields: Any) -> Any:
        instance = object.__new__(self.decode(kind))
        for name, value in self.decode(fields).items():
            object.__setattr__(instance, name, value)
        return instance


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
    linker = Linker(folder, job["definitions"], nki.__name__)
    parts = ("function", "args", "kwargs", "options")
    function, args, kwargs, options = (linker.link(job[part]) for part in parts)
    simulated, binary = job["mode"] == "simulator", job["binary"]
    if job["legacy"]:
        call = _legacy_call(nki, function, job["grid"], options, simulated)
    else:
        kernel = nki.jit(function, **options)[job["lnc"]]
        call = nki.simulate(kernel) if simulated else kernel

    while job["cores"] and not core.claim and not core.take(job["cores"]):
        _publish(folder / STAGE, WAITING)
        time.sleep(POLL_SECONDS)
    _publish(folder / STAGE, "running" if binary else _STAGES[job["mode"]])
    files = {id(array): file for file, array in linker.arrays.items()}
    given = inspect.signature(function).bind_partial(*args, **kwargs).arguments
    inputs = {name: files[id(value)] for name, value in given.items() if id(value) in files}
    printed, encoder = io.StringIO(), Encoder(folder, "output")
    start_ns = time.time_ns()
    if binary:
        outputs = _execute(folder / NEFF, {name: given[name] for name in inputs})[1]
        for file, name in binary["names"].items():
            (folder / file).write_bytes(outputs[name])
    else:
        with contextlib.redirect_stdout(printed if simulated else sys.stdout):
            output = call(*args, **kwargs)
    call_ns = time.time_ns() - start_ns

    changed = {f: a for f, a in linker.arrays.items() if a.tobytes() != (folder / f).read_bytes()}
    if not binary:
        names = {name + _ALIASED * (file in changed): file for name, file in inputs.items()}
        binary = {"output": encoder.encode(output), "inputs": names}
        if job["reusable"]:
            binary.update(_wiring(folder, inputs, linker, encoder))
    return {
        "binary": binary,
        "changed": Encoder(folder, "output_changed").encode(changed),
        "printed": printed.getvalue(),
        "start_ns": start_ns,
        "call_ns": call_ns,
    }


def _execute(neff: Path, arrays: dict[str, np.ndarray]) -> tuple[list[str], dict[str, bytes]]:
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


def _wiring(
    folder: Path, inputs: dict[str, str], linker: Linker, encoder: Encoder
) -> dict[str, Any]:
    """Which of the NEFF's outputs is each returned array. Nothing documents their names, so the
    NEFF runs again, and is of no use unless it gives exactly what the SDK's own call gave."""
    after = {name: linker.arrays[file] for name, file in inputs.items()}
    arrays = {
        name: np.fromfile(folder / inputs[name], np.uint8).view(array.dtype).reshape(array.shape)
        for name, array in after.items()
    }
    try:
        names, outputs = _execute(Path(os.environ["NKI_ARTIFACTS_DIR"], NEFF), arrays)
    except Exception as error:
        print(f"INFO the NEFF cannot be run by itself, so it is not kept: {error!r}")
        return {}
    twins = {
        file: [name for name, data in outputs.items() if data == array.tobytes()]
        for file, array in encoder.arrays.items()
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


def _publish(file: Path, text: str) -> None:
    """The parent sees all of the text or none of it."""
    draft = file.with_suffix(".part")
    draft.write_text(text)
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
    _publish(folder / STAGE, "loading the kernel")
    with (folder / LOG).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    job, had_core = json.loads((folder / JOB).read_text()), bool(core.claim)
    try:
        result = _run_job(folder, job, core)
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    for definition in job["definitions"]:
        sys.modules.pop(definition["module"], None)
    result.update(had_core=had_core, has_core=bool(core.claim), imported=_imported.copy())
    _imported.clear()
    _publish(folder / RESULT, json.dumps(result))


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
                return  # up to NKI 0.6, only the end of a process closes the runtime
            sys.modules["nrtpy"].reset()
            core.release()


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[3:]))  # type: ignore[arg-type]  # hides them
    main(Core(sys.argv[1]), float(sys.argv[2]))

"""The worker process: rebuilds a launch from a job folder, and runs it with AWS's `nki`.

This file runs as a script in the SDK's environment, whose Python may be as old as 3.8. It
imports only the standard library, NumPy and the SDK.
"""

from __future__ import annotations
import __future__

import contextlib
import functools
import importlib
import inspect
import io
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

JOB, RESULT, STAGE = "job.json", "result.json", "stage.txt"
_STAGES = {"simulator": "simulating", "hardware": "compiling and running", "compiler": "compiling"}

SEQUENCES = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
SPANS = {"slice": slice, "range": range}


def dtype_named(name: str) -> np.dtype[Any]:
    try:
        return np.dtype(name)
    except TypeError:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))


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
            self.arrays[file] = raw.view(dtype_named(dtype)).reshape(shape)
        return self.arrays[file]

    def _scalar(self, array: Any) -> Any:
        return self.decode(array)[()]

    def _dtype(self, name: str) -> np.dtype[Any]:
        return dtype_named(name)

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
        self._unlinked: list[tuple[ModuleType, dict[str, Any]]] = []

    def link(self, node: Any) -> Any:
        """Names that only a body uses are bound last, so definitions may refer to each other."""
        value = self.decode(node)
        while self._unlinked:
            self._bind(*self._unlinked.pop())
        return value

    def _bind(self, module: ModuleType, names: dict[str, Any]) -> None:
        vars(module).update({name: self.decode(node) for name, node in names.items()})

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
            self._unlinked.append((module, definition["late"]))
        return self._built[number]

    def _import(self, module: str, path: str) -> Any:
        module = self._nki if module == "nki" else module
        return functools.reduce(
            getattr, filter(None, path.split(".")), importlib.import_module(module)
        )

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        return self.decode(function)(*self.decode(args), **self.decode(kwargs))

    def _instance(self, kind: Any, fields: Any) -> Any:
        instance = object.__new__(self.decode(kind))
        for name, value in self.decode(fields).items():
            object.__setattr__(instance, name, value)
        return instance


def _run_job(folder: Path) -> dict[str, Any]:
    job = json.loads((folder / JOB).read_text())
    sys.path.extend(job["import_path"])
    sys.modules.update(dict.fromkeys(job["hidden"]))  # type: ignore[arg-type]
    nki = importlib.import_module("neuronxcc.nki" if job["legacy"] else "nki")
    if not getattr(nki, "__file__", None):
        raise ImportError(f"`import {nki.__name__}` gave the workbench's emulator, not AWS's")
    linker = Linker(folder, job["definitions"], nki.__name__)
    function, args, kwargs = (linker.link(job[part]) for part in ("function", "args", "kwargs"))
    simulated = job["mode"] == "simulator"
    if job["legacy"]:
        call = _legacy_call(nki, function, job["grid"], simulated)
    else:
        kernel = nki.jit(function)[job["lnc"]]
        call = nki.simulate(kernel) if simulated else kernel

    _publish(folder / STAGE, _STAGES[job["mode"]])
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed if simulated else sys.stdout):
        start_ns, start = time.time_ns(), time.perf_counter_ns()
        output = call(*args, **kwargs)
        call_ns = time.perf_counter_ns() - start
    encoder = Encoder(folder, "output")
    changed = {
        file: array
        for file, array in linker.arrays.items()
        if array.tobytes() != (folder / file).read_bytes()
    }
    return {
        "output": encoder.encode(output),
        "changed": encoder.encode(changed),
        "inputs": _input_files(function, args, kwargs, linker),
        "printed": printed.getvalue(),
        "start_ns": start_ns,
        "call_ns": call_ns,
    }


def _legacy_call(
    nki: ModuleType, function: Callable[..., Any], grid: list[Any], simulated: bool
) -> Callable[..., Any]:
    """Each axis of `grid` is a list of factors: a size, and whether it is spread over cores."""
    nl = importlib.import_module("neuronxcc.nki.language")
    axes = [[nl.nc(size) if on_cores else size for size, on_cores in axis] for axis in grid]
    sizes = tuple(axis[0] if len(axis) == 1 else nl.spmd_dim(*axis) for axis in axes)
    kernel = nki.jit(function) if simulated else nki.baremetal(function, save_neff_name="file.neff")
    kernel = kernel[sizes] if sizes else kernel
    return functools.partial(nki.simulate_kernel, kernel) if simulated else kernel


def _input_files(
    function: Callable[..., Any], args: Any, kwargs: Any, linker: Linker
) -> dict[str, str]:
    """The file of each tensor argument, by its parameter's name, which the profiler asks for."""
    files = {id(array): file for file, array in linker.arrays.items()}
    given = inspect.signature(function).bind_partial(*args, **kwargs).arguments
    return {name: files[id(value)] for name, value in given.items() if id(value) in files}


def _publish(file: Path, text: str) -> None:
    """The parent sees all of the text or none of it."""
    draft = file.with_suffix(".part")
    draft.write_text(text)
    draft.replace(file)


def _end_with_parent() -> None:
    """The parent holds our input open. If it is killed, we must not go on holding a core."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    if os.getpgrp() == os.getsid(0):  # the group is the run's own, not a shell's job
        threading.Thread(target=watch, daemon=True).start()


def main(folder: Path) -> None:
    own_folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != own_folder]
    _end_with_parent()
    try:
        result = _run_job(folder)
    except Exception as error:
        traceback.print_exc()
        result = {"error": f"{type(error).__name__}: {error}"}
    _publish(folder / RESULT, json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

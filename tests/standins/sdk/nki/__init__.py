"""A stand-in for AWS's `nki`, with the launch interfaces that CONTRIBUTING.md lists.

It follows what users report of the SDK, which that page credits. STANDIN_FOLDER receives a record
of each launch, and holds a cache that goes stale as AWS's is documented to. STANDIN_FAULT names a
failure to act out.
"""

import functools
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

__version__ = os.environ.get("STANDIN_VERSION", "0.6.0+standin")

COMPILE_SECONDS = 0.05
_AT_IMPORT = dict(os.environ)
_FOLDER = Path(os.environ.get("STANDIN_FOLDER", "."))
_FAULT = os.environ.get("STANDIN_FAULT")
_LOGGED = {
    "no-libarchive": "libarchive.so.13: cannot open shared object file\n",
    "no-line": "[NCC_IBIR229] Allocated memory out of bound - Please open a support ticket\n",
}
_OPCODES = """\
+---------------+-------+
| Opcode        | Count |
+---------------+-------+
| TENSOR_SCALAR | 1     |
| DMA_DIRECT2D  | 2     |
+---------------+-------+
"""


class Kernel:
    def __init__(self, func, lnc=1, compile_config=None, schedule=None, kwargs=None):
        functools.update_wrapper(self, func)
        self.func, self.lnc = func, lnc
        self.compile_config, self._schedule, self.kwargs = compile_config, schedule, kwargs

    def with_schedule(self, edges):
        return Kernel(self.func, self.lnc, self.compile_config, edges, self.kwargs)

    def __getitem__(self, lnc):
        return Kernel(self.func, lnc, self.compile_config, self._schedule, self.kwargs)

    def __call__(self, *args, **kwargs):
        from nki import backend

        if backend.running:
            return self.func(*args, **kwargs)
        _record("hardware", self)
        neff = self._compile(args, kwargs)  # on every call
        start_runtime()
        if self.lnc != int(_AT_IMPORT["NEURON_LOGICAL_NC_CONFIG"]):
            raise RuntimeError("NRT Error NRT_INVALID(2): the NEFF has another LNC degree")
        if _FAULT == "busy":
            print("ERROR  NRT:nrt_allocate_neuron_cores  Logical Neuron Core(s) not available")
            raise RuntimeError("NRT Error NRT_FAILURE(1): nrt_init")
        if _FAULT == "no-device":
            raise RuntimeError("NRT Error NRT_FAILURE(1): nrt_init")
        given = arguments_of(self.func, args, kwargs)
        before = {name: array.tobytes() for name, array in given.items()}
        output = backend.execute(self.func, args, kwargs, self.lnc)
        if neff.exists():
            inputs = [n + ".must_alias_input" * (given[n].tobytes() != before[n]) for n in given]
            _complete_neff(neff, inputs, neff_outputs(output, given, inputs))
        if _FAULT == "zeros":
            for array in output if isinstance(output, tuple | list) else [output]:
                array[...] = 0
        if _FAULT == "untyped":
            return output.view(f"V{output.itemsize}")
        return self._cached(output) if _FAULT == "stale-cache" else output

    def _compile(self, args, kwargs):
        source = inspect.getsource(self.func)
        assert source.startswith("def "), source
        artifacts = Path(_AT_IMPORT["NKI_ARTIFACTS_DIR"])
        if shutil.which("neuronx-cc") is None:
            print(f"python: can't open file '{artifacts}/None'")
            raise RuntimeError("neuronx-cc compilation failed with exit code 2")
        if any(artifacts.glob("*")):
            raise RuntimeError("[NCC_IDRV077] the artifacts directory is not empty")
        (artifacts / "sg00").mkdir(parents=True)
        time.sleep(COMPILE_SECONDS)
        where = f"{inspect.getfile(self.func)}:{self.func.__code__.co_firstlineno + 1}"
        log = artifacts / "log-neuron-cc.txt"
        log.write_text("WARNING [NCC_IXXX000] noise\nthe long story\n" + _LOGGED.get(_FAULT, ""))
        if _FAULT == "compile-error":
            raise RuntimeError(f"neuronx-cc failed\n{where}: [NCC_IBIR229] allocation failed")
        if _FAULT == "unverified":
            raise RuntimeError(f"{where}: Generated MLIR failed verification")
        if _FAULT in _LOGGED:
            raise RuntimeError("neuronx-cc compilation failed with exit code 70")
        _act_out_fault()
        log.write_text("".join(f"INFO Time-aware simulation time: {n}\n" for n in (27590, 26000)))
        (artifacts / "sg00/instruction_stats.txt").write_text(_OPCODES, encoding="utf-8")
        if _FAULT != "no-neff":
            has_lines = _AT_IMPORT.get("NKI_DEBUG_INFO") == "True"
            (artifacts / "kernel.neff").write_text(f"{where * has_lines}\n")
        return artifacts / "kernel.neff"

    def _cached(self, output):
        entry = _FOLDER / f"{self.func.__name__}-{output.shape}.npy"
        if not entry.exists():
            np.save(entry, output)
        return np.load(entry)


def arguments_of(function, args, kwargs):
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    return {name: value for name, value in given.items() if isinstance(value, np.ndarray)}


def neff_outputs(output, given, inputs):
    """By names that say nothing of their order. An input that is written keeps its own."""
    aliased = {name.split(".")[0]: given[name.split(".")[0]] for name in inputs if "." in name}
    returned = output if isinstance(output, tuple | list) else [output]
    arrays = (a for a in returned if hasattr(a, "shape"))
    fresh = [a for a in arrays if not any(np.shares_memory(a, b) for b in aliased.values())]
    return {f"v{9 - n}": array for n, array in reversed(list(enumerate(fresh)))} | aliased


def _complete_neff(neff, inputs, outputs):
    """Its lines are its inputs' names, a source line, and what the stand-in of nrtpy runs."""
    frozen = tempfile.mkdtemp(prefix="neff", dir=_FOLDER)
    for file in [Path("job"), *Path().glob("*.*")]:
        shutil.copy(file, frozen)
    about = {"job": frozen, "sizes": {name: array.nbytes for name, array in outputs.items()}}
    compiled = neff.stat()
    neff.write_text(f"{' '.join(inputs)}\n{neff.read_text()}{json.dumps(about)}\n")
    os.utime(neff, ns=(compiled.st_atime_ns, compiled.st_mtime_ns))


def jit(fn=None, *, compile_config=None, **kwargs):
    make = functools.partial(Kernel, compile_config=compile_config, kwargs=kwargs)
    return make if fn is None else make(fn)


def later_decorator(function):
    return function


def simulate(kernel):
    kernel = kernel if isinstance(kernel, Kernel) else Kernel(kernel)

    def simulated(*args, **kwargs):
        from nki import backend

        _record("simulator", kernel)
        _act_out_fault()
        if __version__.startswith("0.3") and _AT_IMPORT.get("NKI_PRECISE_FP") != "1":
            args = [x.astype(np.float32) if str(x.dtype) == "bfloat16" else x for x in args]
        return backend.execute(kernel.func, args, kwargs, kernel.lnc)

    return simulated


def start_runtime():
    from nki import backend

    try:
        if __version__ >= "0.7":
            import nrtpy  # noqa: F401
        folders = _AT_IMPORT.get("LD_LIBRARY_PATH", "").split(os.pathsep)
        if not any(Path(folder, "libnrt.so.1").exists() for folder in folders):
            raise ImportError("libnrt.so.1: cannot open shared object file")
    except ImportError as error:
        raise ImportError("nki.runtime is not available on this platform") from error
    if backend.take_core(_FOLDER) and _AT_IMPORT.get("NEURON_RT_RESET_CORES") != "0":
        (_FOLDER / "reset").write_text(str(time.time_ns()))


def _act_out_fault():
    once = _FOLDER / "next-fault"  # for a process that is already running
    fault = once.read_text() if once.exists() else _FAULT
    once.unlink(missing_ok=True)
    if fault in ("crash", "hang"):
        compiler = subprocess.Popen(["sleep", "600"])
        append("children", compiler.pid)
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        compiler.wait()


def _record(mode, kernel):
    launch = {"mode": mode, "lnc": kernel.lnc, "pid": os.getpid(), "python": sys.executable}
    launch |= {"config": repr(kernel.compile_config), "options": repr(kernel.kwargs)}
    append("launches", {**launch, "environment": _AT_IMPORT})


def append(name, entry):
    with (_FOLDER / name).open("a") as file:
        print(json.dumps(entry), file=file)

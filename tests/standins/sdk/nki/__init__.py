"""A stand-in for AWS's `nki`, with the launch interfaces that docs/interfaces.md lists.

STANDIN_FOLDER receives a record of each launch, and holds a cache that goes stale as AWS's is
documented to. STANDIN_FAULT names a failure to act out.
"""

import functools
import inspect
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

__version__ = os.environ.get("STANDIN_VERSION", "0.6.0+standin")

COMPILE_SECONDS = 0.05
_AT_IMPORT = dict(os.environ)
_FOLDER = Path(os.environ.get("STANDIN_FOLDER", "."))
_FAULT = os.environ.get("STANDIN_FAULT")


class Kernel:
    def __init__(self, func, lnc=1):
        functools.update_wrapper(self, func)
        self.func, self.lnc, self.compiled = func, lnc, False

    def __getitem__(self, lnc):
        return Kernel(self.func, lnc)

    def __call__(self, *args, **kwargs):
        from nki import backend

        if backend.running:
            return self.func(*args, **kwargs)
        _record("hardware", self)
        if not self.compiled:
            self._compile()
        if self.lnc != int(_AT_IMPORT["NEURON_LOGICAL_NC_CONFIG"]):
            raise RuntimeError("NRT Error NRT_INVALID(2): the NEFF has another LNC degree")
        if _FAULT == "busy":
            print("ERROR  NRT:nrt_allocate_neuron_cores  NeuronCore(s) not available", flush=True)
            raise RuntimeError("NRT Error NRT_FAILURE(1): nrt_init")
        if _FAULT == "no-device":
            raise RuntimeError("NRT Error NRT_FAILURE(1): nrt_init")
        output = backend.execute(self.func, args, kwargs, self.lnc)
        if _FAULT == "untyped":
            return output.view(f"V{output.itemsize}")
        return self._cached(output) if _FAULT == "stale-cache" else output

    def _compile(self):
        source = inspect.getsource(self.func)
        assert source.startswith("def "), source
        time.sleep(COMPILE_SECONDS)
        if _FAULT == "compile-error":
            Path("log-neuron-cc.txt").write_text("WARNING [NCC_IXXX000] noise\nthe long story\n")
            where = f"{inspect.getfile(self.func)}:{self.func.__code__.co_firstlineno + 1}"
            raise RuntimeError(f"neuronx-cc failed\n{where}: [NCC_IBIR229] allocation failed")
        _act_out_fault()
        if _FAULT != "no-neff":
            artifacts = Path(_AT_IMPORT["NKI_ARTIFACTS_DIR"])
            artifacts.mkdir()
            (artifacts / "kernel.neff").write_text(source)
        self.compiled = True

    def _cached(self, output):
        entry = _FOLDER / f"{self.func.__name__}-{output.shape}.npy"
        if not entry.exists():
            np.save(entry, output)
        return np.load(entry)


def jit(fn=None, **kwargs):
    return jit if fn is None else Kernel(fn)


def simulate(kernel):
    kernel = kernel if isinstance(kernel, Kernel) else Kernel(kernel)

    def simulated(*args, **kwargs):
        from nki import backend

        _record("simulator", kernel)
        _act_out_fault()
        return backend.execute(kernel.func, args, kwargs, kernel.lnc)

    return simulated


def _act_out_fault():
    if _FAULT in ("crash", "hang"):
        compiler = subprocess.Popen(["sleep", "600"])
        _append("children", compiler.pid)
        if _FAULT == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        compiler.wait()


def _record(mode, kernel):
    launch = {"mode": mode, "lnc": kernel.lnc, "pid": os.getpid(), "python": sys.executable}
    _append("launches", {**launch, "environment": _AT_IMPORT})


def _append(name, entry):
    with (_FOLDER / name).open("a") as file:
        print(json.dumps(entry), file=file)

"""The legacy launchers, as AWS documented them and as course code calls them, on plain NumPy."""

import inspect
import itertools
import json
import os
from pathlib import Path

from neuronxcc.nki import language


class Kernel:
    def __init__(self, func, grid=(), neff=None):
        self.func, self.grid, self.neff = func, grid, neff

    def __getitem__(self, grid):
        return Kernel(self.func, grid if isinstance(grid, tuple) else (grid,), self.neff)

    def __call__(self, *args, **kwargs):
        if language.point is not None:
            return self.func(*args, **kwargs)
        assert self.neff, "with NumPy arrays, only baremetal reaches the device"
        Path(self.neff).write_text(" ".join(inspect.signature(self.func).parameters) + "\n\n")
        return _launch("hardware", self, args, kwargs)


def jit(func, **options):
    return Kernel(func)


def baremetal(func, save_neff_name=None, additional_compile_opt=""):
    os.environ["STANDIN_COMPILE_OPT"] = additional_compile_opt
    return Kernel(func, neff=save_neff_name or os.devnull)


def simulate_kernel(kernel, *args, **kwargs):
    return _launch("simulator", kernel, args, kwargs)


def _launch(mode, kernel, args, kwargs):
    launch = {"mode": mode, "grid": kernel.grid, "environment": dict(os.environ)}
    with open(Path(os.environ["STANDIN_FOLDER"], "launches"), "a") as file:
        print(json.dumps(launch), file=file)
    for language.point in itertools.product(*map(range, kernel.grid)):
        output = kernel.func(*args, **kwargs)
    language.point = None
    return output

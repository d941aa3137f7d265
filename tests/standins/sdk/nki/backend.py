"""How the stand-in computes: a few operations on plain NumPy, or all of them on the emulator."""

import fcntl
import functools
import os

import numpy as np

EMULATED = os.environ.get("STANDIN_BACKEND") == "emulator"
running = False
_cores = []


class Tensor(np.ndarray):
    def ap(self, pattern, partition_axes):
        return self.reshape([count for _, count in pattern])


def take_core(folder):
    """The chip has two. Gives False if this process has one already."""
    if _cores:
        return False
    for number in range(2):
        core = (folder / f"core{number}").open("a")
        try:
            fcntl.flock(core, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            core.close()
            continue
        _cores.append(core)
        return True
    print("ERROR  NRT:nrt_allocate_neuron_cores  Logical Neuron Core(s) not available")
    raise RuntimeError("NRT Error NRT_FAILURE(1): nrt_init")


def free_core():
    while _cores:
        _cores.pop().close()


def execute(function, args, kwargs, lnc):
    global running
    running = True
    try:
        if EMULATED:
            return _emulate(function, args, kwargs, lnc)
        return function(*(x.view(Tensor) if type(x) is np.ndarray else x for x in args), **kwargs)
    finally:
        running = False


def _emulate(function, args, kwargs, lnc):
    from workbench.runners.emulate import emulate, emulator_settings

    version = os.environ.get("STANDIN_VERSION", "0.6")[:3]
    return emulate(function, args, kwargs, emulator_settings(None, lnc, version)).output


def complete(namespace):
    """Give a module the emulator's names, or else a stub for each name that it lacks."""
    if EMULATED:
        from workbench.runners.nki_module import emulated_modules

        module = emulated_modules()[namespace["__name__"]]
        namespace.update({name: getattr(module, name) for name in module.__all__})
        return

    @functools.cache
    def stub(name):
        if name.startswith("_"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"the stand-in has no {name}")

        return missing

    namespace["__getattr__"] = stub


def only_while_running(function):
    @functools.wraps(function)
    def guarded(*args, **kwargs):
        assert running, "AWS's function was called outside AWS's launch"
        return function(*args, **kwargs)

    return guarded

"""A stand-in for AWS's runtime binding, with its documented calls."""

import json
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

_FOLDERS = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
if not any(os.path.exists(os.path.join(folder, "libnrt.so.1")) for folder in _FOLDERS):
    raise ImportError("libnrt.so.1: cannot open shared object file")


def reset():
    sys.modules["nki.backend"].free_core()


class NrtpyTensor:
    def __init__(self, array):
        self.array = array

    @classmethod
    def from_numpy(cls, array, name=None):
        return cls(array.copy())

    def numpy(self):
        return self.array.copy()


class NrtpyModel:
    """The stand-in's NEFF names a copy of the job that was compiled, which is as frozen."""

    def __init__(self, inputs, about):
        self._about = about
        self.input_tensors_info = dict.fromkeys(inputs)
        self.output_tensors_info = {n: SimpleNamespace(size=s) for n, s in about["sizes"].items()}

    @classmethod
    def load_from_neff(cls, path):
        inputs, _, about = Path(path).read_text().splitlines()
        return cls(inputs.split(), json.loads(about))

    def __call__(self, inputs, outputs=None):
        import nki
        from nki import backend

        if inputs.keys() != self.input_tensors_info.keys():
            raise RuntimeError("NRT Error NRT_INVALID(2): an input is missing")
        nki.start_runtime()
        nki.append("executions", os.getpid())
        folder = Path(self._about["job"])
        job = pickle.loads((folder / "job").read_bytes())
        function, args, kwargs, _ = sys.modules["__main__"].Reader(folder, job["bundle"]).link()
        given = nki.arguments_of(function, args, kwargs)
        for name, tensor in inputs.items():
            given[name.split(".")[0]][...] = tensor.array
        made = nki.neff_outputs(backend.execute(function, args, kwargs, job["lnc"]), given, inputs)
        if outputs is None:
            return {name: NrtpyTensor(array) for name, array in made.items()}
        for name, tensor in outputs.items():
            values = np.frombuffer(made[name].tobytes(), tensor.array.dtype)
            tensor.array = values.reshape(tensor.array.shape)

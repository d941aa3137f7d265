"""A stand-in for as much of native PyTorch as it takes to compile a kernel in a graph."""

import os
import re

import numpy as np

from nki import backend


class Tensor(np.ndarray):
    def to(self, device):
        return self

    def cpu(self):
        return self


def ones(*shape):
    return np.ones(shape, np.float32).view(Tensor)


def compile(function, **options):
    def compiled(*args):
        kernels = os.environ.get("NEURON_LOGICAL_NC_CONFIG")
        flag = re.search(r"--lnc=(\d)", os.environ.get("NEURON_CC_FLAGS", ""))
        if (kernels or "1") != (flag[1] if flag else kernels or "2"):
            raise RuntimeError("[NCC_EVRF066] the kernel was traced for another LNC degree")
        return backend.execute(function, args, {}, 1).view(Tensor)

    return compiled

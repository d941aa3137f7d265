"""Other people's kernels, run as they wrote them from checkouts that the user already has."""

from __future__ import annotations

import ast
import csv
import hashlib
import importlib
import re
import runpy
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.platform.targets import Target, find_target
from workbench.core.trace import Trace
from workbench.core.values.arrays import Spec
from workbench.runners.dispatch import run_emulated

TABLE = Path(__file__).with_name("published.csv")
_PROFILED_ENGINES = ("tensor", "vector", "scalar", "dma")
_SHAPES = re.compile(r"(\w*(?:float|int)\d+)\[([\d,]+)\]")
# Autocomp logs each step of a search as text, which relies on its harness for these imports.
_LOGGED_STEP = re.compile(r"^code=('''.*?'''),\nscore=", re.MULTILINE | re.DOTALL)
_HARNESS = """import math, numpy as np, neuronxcc.nki as nki
from neuronxcc.nki import isa as nisa, language as nl, typing as nt
from neuronxcc.nki.language import par_dim
"""


class Source(NamedTuple):
    """Where some kernels and their times were published."""

    project: str  # sources with the same authors or problems share it, and are left out together
    repository: str  # on GitHub. Its checkout has the name after the slash
    commit: str
    nki_version: str
    package_root: str = ""  # if the kernels import their neighbours

    @property
    def checkout(self) -> str:
        return self.repository.partition("/")[2]


_TUTORIALS, _NKIBENCH = "AWS's tutorials", "NKIBench"
SOURCES = {
    "tutorial": Source(_TUTORIALS, "aws-neuron/aws-neuron-sdk", "81ce03a", "0.6"),
    "legacy tutorial": Source(_TUTORIALS, "aws-neuron/nki-samples", "b2be1a5", "legacy"),
    "nki-autotune": Source("nki-autotune", "awslabs/nki-autotune", "dcc23bb", "0.3"),
    "nki-library": Source("nki-library", "aws-neuron/nki-library", "ddbca35", "0.3", "src"),
    "Tilebench": Source(
        "Tilebench", "Deep-Learning-Profiling-Tools/Tilebench", "bca791b", "0.7", "."
    ),
    "NKIBench": Source(_NKIBENCH, "zhang677/AccelOpt", "47e29a7", "legacy"),
    "kda-for-trainium": Source(_NKIBENCH, "Jerry2423/kda-for-trainium", "90770f2", "legacy"),
    "fusion": Source("Kernel fusion", "allenkchau/trainium-kernel-fusion", "d709ddf", "legacy"),
    "Autocomp": Source("Autocomp", "ucb-bar/autocomp", "dd26a56", "legacy"),
    "CS149": Source("CS149", "xaviergonzalez/asst4-trainium2", "d155261", "legacy"),
}

# What each project's times taught the model, undone: the figure that AWS or another project gives.
# A dict has a value for each chip.
UNLEARNT: dict[str, dict[str, Any]] = {
    _TUTORIALS: {
        "sinks_fills": False,
        "broadcasts_on_tensor": False,
        "dma_strided_bytes_per_ns": 25.0,
    },
    "nki-autotune": {"folds_zeroing": False},
    "Tilebench": {
        "second_core_launch_ns": 500.0,  # the least absolute error on the others at LNC 2
        "hbm_bytes_per_ns": 716.0,
        "scatter_ns": 0.0,
        "dma_wide_transpose_share": 0.9,
    },
    _NKIBENCH: {
        "vector_start_cycles": 60,
        "vector_psum_start_cycles": 60,
        "scalar_start_cycles": 60,
        "scalar_psum_start_cycles": 60,
        "reciprocal_cycles": 8.0,
        "dma_bytes_per_ns": {"trn1": 17.0, "trn2": 23.0},
        "reuse_distance_bytes": -1,
        "copies_on_scalar": False,
    },
    "CS149": {"launch_ns": 13_000.0, "swdge_ns": 555.0},
}


@dataclass(frozen=True)
class Published:
    """One launch of a kernel, and what was measured."""

    problem: str
    role: str  # open or set aside
    source: Source
    file: str
    digest: str  # the start of the SHA-256 of that file's text; empty where it is not known
    call: str  # Python, in which `float32[2,3]` is a tensor
    target: str
    lnc: int
    measured_ns: float
    busy_ns: dict[str, float]  # of the engines for which it was published

    @property
    def name(self) -> str:
        shapes = _SHAPES.sub(lambda found: found[2].replace(",", "x"), self.call)
        return f"{Path(self.file).stem}: {shapes}"

    @property
    def family(self) -> str:
        """Variants of one problem share it if they have the same inputs, chip and LNC."""
        inputs = " ".join(found[0] for found in _SHAPES.finditer(self.call))
        return f"{self.source.project} {self.problem} {inputs} {self.target} {self.lnc}"

    @property
    def unfitted_target(self) -> Target:
        """Its chip, with no figure that was fitted to its own project."""
        figures = UNLEARNT.get(self.source.project, {})
        own = {name: v[self.target] if isinstance(v, dict) else v for name, v in figures.items()}
        return replace(find_target(self.target), **own)

    def unavailable(self, folder: Path) -> str:
        """Why its kernel cannot be run from `folder`, or nothing if it can."""
        path = folder / self.source.checkout / self.file
        wanted = f"{self.source.repository} at {self.source.commit}"
        if not path.is_file():
            return f"{folder / self.source.checkout} is not a checkout of {wanted}"
        if self.digest and digest(path) != self.digest:
            return f"{path} differs from the file in {wanted}"
        return ""

    def trace(self, folder: Path) -> Trace:
        source, checkout = self.source, folder / self.source.checkout
        entry, _, arguments = self.call.partition("(")
        # Some kernels log as they are traced.
        with (
            _names_in(checkout, self.file, source.package_root, entry) as names,
            redirect_stdout(None),
        ):
            text = "_arguments(" + _SHAPES.sub(r"_Spec([\2], '\1')", arguments)
            args, kwargs = eval(text, {**names, "_Spec": Spec, "_arguments": _arguments})
            kwargs |= {"target": self.target, "lnc": self.lnc, "nki_version": source.nki_version}
            trace = run_emulated(names[entry], args, kwargs, computes=False).trace
        assert trace is not None
        trace.compiler_flags = ("--disable-dge",) if source.project == _NKIBENCH else ()
        return trace


def published() -> list[Published]:
    with TABLE.open(newline="", encoding="utf-8") as table:
        return [_from_row(row) for row in csv.DictReader(table)]


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:8]


def _from_row(row: dict[str, str]) -> Published:
    total_ns = float(row["measured_us"]) * 1e3
    busy_ns = {engine: float(row[engine]) * total_ns for engine in _PROFILED_ENGINES if row[engine]}
    where = SOURCES[row["source"]], row["file"], row["digest"], row["call"]
    return Published(
        row["problem"], row["role"], *where, row["target"], int(row["lnc"]), total_ns, busy_ns
    )


def _arguments(*args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, kwargs


@contextmanager
def _names_in(checkout: Path, file: str, package_root: str, entry: str) -> Iterator[dict[str, Any]]:
    """What a file defines. Its package is importable only meanwhile."""
    if file.endswith("_trace.py"):
        steps = _LOGGED_STEP.findall((checkout / file).read_text(encoding="utf-8"))
        with tempfile.TemporaryDirectory() as folder:
            script = Path(folder, f"{entry}.py")
            logged = steps[int(entry.removeprefix("step_"))]
            script.write_text(_HARNESS + ast.literal_eval(logged), encoding="utf-8")
            yield {entry: runpy.run_path(str(script))["test"]}
        return
    if not package_root:
        yield runpy.run_path(str(checkout / file))
        return
    parts = Path(file).relative_to(package_root).with_suffix("").parts
    sys.path.insert(0, root := str(checkout / package_root))
    try:
        yield vars(importlib.import_module(".".join(parts)))
    finally:
        sys.path.remove(root)
        for name in [name for name in sys.modules if name.partition(".")[0] == parts[0]]:
            del sys.modules[name]

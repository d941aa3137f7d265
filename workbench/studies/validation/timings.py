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
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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

    repository: str  # on GitHub. Its checkout has the name after the slash
    commit: str
    times: str
    nki_version: str
    dge_disabled: bool = False
    package_root: str = ""  # if the kernels import their neighbours

    @property
    def checkout(self) -> str:
        return self.repository.partition("/")[2]


_KDA = "Jerry2423/kda-for-trainium"
SOURCES = {
    "tutorial": Source(
        "aws-neuron/aws-neuron-sdk",
        "81ce03a",
        "yahavb/trainium-agent-labs at 3704662 and e390f63, projects/*-kernel-settings-loop",
        "0.6",
    ),
    "legacy tutorial": Source(
        "aws-neuron/nki-samples",
        "b2be1a5",
        "AWS's matmul and Mamba tutorials of SDK 2.26",
        "legacy",
    ),
    "nki-autotune": Source(
        "awslabs/nki-autotune", "dcc23bb", "The MFU in each file's name, of 78.64 TFLOPS", "0.3"
    ),
    "nki-library": Source(
        "aws-neuron/nki-library",
        "ddbca35",
        "tpbSgCyclesSum in its tests, read as picoseconds",
        "0.3",
        package_root="src",
    ),
    "NKIBench": Source(
        "zhang677/AccelOpt",
        "47e29a7",
        "experiments/full_complete_local/profile_results.csv",
        "legacy",
        dge_disabled=True,
    ),
    "NKIBench on trn2": Source(
        "zhang677/AccelOpt", "47e29a7", f"{_KDA} at 90770f2, baselines.json", "legacy", True
    ),
    "kda-for-trainium": Source(_KDA, "90770f2", "workspaces/*/benchmark.csv", "legacy", True),
    "Tilebench": Source(
        "Deep-Learning-Profiling-Tools/Tilebench",
        "bca791b",
        "results/TRN2/csv",
        "0.7",
        package_root=".",
    ),
    "trainium-kernel-fusion": Source(
        "allenkchau/trainium-kernel-fusion", "d709ddf", "profiling/reports and artifacts", "legacy"
    ),
    "Autocomp": Source("ucb-bar/autocomp", "dd26a56", "The scores in examples/trn-*", "legacy"),
    "CS149": Source("xaviergonzalez/asst4-trainium2", "d155261", "writeup.md", "legacy"),
}


@dataclass(frozen=True)
class Published:
    """One launch of a kernel, and what was measured."""

    problem: str
    role: str  # open or set aside
    source: Source
    file: str
    digest: str  # the start of the SHA-256 of that file's text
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
        return f"{self.problem} {inputs} {self.target} {self.lnc}"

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
        trace.compiler_flags = ("--disable-dge",) if source.dge_disabled else ()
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

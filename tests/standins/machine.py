"""Fixtures that turn this machine into one with a stand-in SDK, profiler and device."""

import contextlib
import importlib.util
import json
import os
import shutil
import sys
import sysconfig
import tempfile
import time
import types
import venv
from pathlib import Path

import psutil
import pytest

from workbench.core.platform import environment, installed_sdk
from workbench.runners.sdk import job, process, runner

HERE = Path(__file__).parent
DEVICE_NS = 12_500  # what the stand-in profiler reports
IMAGES = {"2.32": "0.6", "2.33": "0.7", "2.34": "0.8", "later": "0.9"}  # each one's NKI


def make_environment(folder, *import_paths):
    """A second Python with NumPy and ml_dtypes, but no workbench. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for name in ("numpy", "ml_dtypes"):
        installed = Path(importlib.util.find_spec(name).origin).parent
        (packages / name).symlink_to(installed)
    (folder / "bin/neuronx-cc").symlink_to(shutil.which("true"))
    (packages / "standins.pth").write_text("\n".join(map(str, import_paths)))
    return packages


class Machine:
    def __init__(self, folder, python, monkeypatch):
        self.folder, self.python, self.monkeypatch = folder, python, monkeypatch
        (folder / "jobs").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(folder / "jobs"))
        self.constants = [
            (environment, "DEVICE_FILES", str(folder / "dev" / "neuron[0-9]*")),
            (environment, "DEVICE_FOLDER", str(folder / "sys")),
            (installed_sdk, "TOOLS_FOLDER", str(HERE / "tools")),
            (installed_sdk, "IMAGE_ENVIRONMENTS", str(folder / "opt" / "venv_*")),
            (installed_sdk, "LIBRARY_FOLDER", str(folder / "lib")),
            (job, "RAMP_SECONDS", 0.0),
        ]
        for constant in self.constants:
            monkeypatch.setattr(*constant)
        (folder / "lib").mkdir(exist_ok=True)
        (folder / "lib/libnrt.so.1").touch()
        runner.warn_once.cache_clear()
        monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
        monkeypatch.setenv("STANDIN_PYTHON", sys.executable)
        monkeypatch.setenv("WORKBENCH_SDK_PYTHON", python)
        monkeypatch.setenv("STANDIN_FOLDER", str(folder))
        monkeypatch.setenv("PATH", os.defpath)
        monkeypatch.delenv("PYTHONPATH", raising=False)

    def make_image(self, nrtpy, release="2.34", chip="Trn1"):
        """A machine image: a chip, and four environments of which the last may have had nrtpy
        installed. Returns their Pythons."""
        self.add_chip(chip)
        self.monkeypatch.delenv("WORKBENCH_SDK_PYTHON")
        self.monkeypatch.setenv("STANDIN_VERSION", f"{IMAGES[release]}.0+standin")
        (self.folder / "lib/libnrt.so.2.35.30.0").touch()
        folders = [self.folder / f"opt/venv_{name}" for name in ("jax", "nki", "pytorch", "vllm")]
        for folder in folders:
            packages = make_environment(folder, HERE / "sdk")
            (packages / f"nki-{IMAGES[release]}.0.dist-info").mkdir()
        if nrtpy:
            shutil.copy(HERE / "nrtpy.py", packages)
            (packages / "nrtpy-2.35.30.dist-info").mkdir()
        return [str(folder / "bin/python") for folder in folders]

    def make_old_image(self, compiler="2.21.33363.0"):
        """An image whose only NKI is the compiler's `neuronxcc.nki`."""
        self.add_chip()
        self.monkeypatch.delenv("WORKBENCH_SDK_PYTHON")
        self.monkeypatch.setenv("STANDIN_COMPILER", compiler)
        packages = make_environment(self.folder / "opt/venv_pytorch", HERE / "legacy_sdk")
        (packages / f"neuronx_cc-{compiler}.dist-info").mkdir()

    def add_chip(self, kind="Trn1"):
        architecture = self.folder / "sys/neuron0/info/architecture"
        architecture.mkdir(parents=True)
        (architecture / "instance_type").write_text(f"{kind}\n")
        (self.folder / "dev").mkdir()
        (self.folder / "dev/neuron0").touch()

    def fault(self, name):
        self.monkeypatch.setenv("STANDIN_FAULT", name or "")

    def use_whole_api(self):
        """Let the stand-in borrow the emulator, for kernels beyond its own few operations."""
        self.monkeypatch.setenv("STANDIN_BACKEND", "emulator")
        paths = (
            str(HERE.parents[1]),
            str(Path(importlib.util.find_spec("numpy").origin).parents[1]),
        )
        self.monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))

    @contextlib.contextmanager
    def time_running_out(self):
        """A timeout of 30 s, on a clock that runs only once a hang has begun."""
        steps = []

        def monotonic():
            steps.append(20 * len(self.records("children")))
            return sum(steps)

        with self.monkeypatch.context() as patch:
            patch.setenv("WORKBENCH_TIMEOUT", "30")
            clock = types.SimpleNamespace(**vars(time) | {"monotonic": monotonic})
            patch.setattr(process, "time", clock)
            patch.setattr(process, "_POLL_SECONDS", 0.25)  # long enough to redraw the progress
            yield

    def extend_to_child_processes(self):
        """Notebooks and commands that start in this Python see the same machine."""
        lines = [
            "import sys",
            f"if sys.prefix == {sys.prefix!r} and not sys.flags.safe_path:",
            f"    sys.path.insert(0, {str(HERE.parents[1])!r})",
            *(f"    import {m.__name__} as m; m.{name} = {v!r}" for m, name, v in self.constants),
        ]
        (self.folder / "site").mkdir()
        (self.folder / "site/sitecustomize.py").write_text("\n".join(lines))
        self.monkeypatch.setenv("PYTHONPATH", str(self.folder / "site"), prepend=os.pathsep)

    def records(self, name):
        file = self.folder / name
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def end_session(self):
        if process.session.cache_info().currsize:
            process.session().close()
        process.session.cache_clear()

    def leftovers(self):
        """The temporary files that outlast the session, apart from the claims to cores."""
        self.end_session()
        return [path for path in (self.folder / "jobs").iterdir() if "-cores-" not in path.name]

    def survivors(self):
        workers = [launch["pid"] for launch in self.records("launches")]
        return survivors_among(workers + self.records("children"))

    def wait_for_child(self):
        deadline = time.monotonic() + 60
        while not self.records("children") and time.monotonic() < deadline:
            time.sleep(0.02)


def survivors_among(pids):
    """Those that are still alive after a moment to die."""
    deadline = time.monotonic() + 10
    while (alive := list(filter(_is_alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return alive


def _is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def machine(tmp_path, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "sdk-environment"
    if not folder.exists():
        make_environment(folder, HERE / "sdk")
    made = Machine(tmp_path, str(folder / "bin" / "python"), monkeypatch)
    made.end_session()
    yield made
    made.end_session()

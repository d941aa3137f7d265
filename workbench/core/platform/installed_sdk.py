"""Finds AWS's SDK and its tools, and what each of them can do here, without a network request."""

import functools
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path

from packaging.version import InvalidVersion, Version

from workbench.core.platform.capabilities import LEGACY, NKI_VERSIONS, checked_version, is_newer
from workbench.core.platform.environment import (
    TIMEOUT_VARIABLE,
    Environment,
    find_devices,
    timeout_seconds,
    variable,
)

SDK_PYTHON_VARIABLE = "WORKBENCH_SDK_PYTHON"
_INDEX = "https://pip.repos.neuron.amazonaws.com"
INSTALL_COMMAND = f'pip install "nki>=0.3" "neuronx-cc>=2.24" --extra-index-url {_INDEX}'

IMAGE_ENVIRONMENTS = "/opt/aws_neuronx_venv_*"
TOOLS_FOLDER = "/opt/aws/neuron/bin"
LIBRARY_FOLDER = "/opt/aws/neuron/lib"
COMPILER = "neuronx-cc"

_OWN_PACKAGES = Path(sysconfig.get_path("purelib"))
_FIRST_WITH_NRTPY = (0, 7)  # earlier versions of nki conflict with that package
_LAST_LEGACY_COMPILER = (2, 24)  # of Neuron SDK 2.29

_PLACEHOLDER = "`nki` is PyPI's placeholder, not AWS's package, and raises as it is imported"
_ABSENT = "AWS's `nki` is not installed"
_OTHER_NRTPY = "this is an unrelated package of that name, from PyPI"
_REPORT_MARK = "nki-report:"
_TRY_IMPORTS = f"""
import contextlib, importlib, importlib.metadata, json, pkgutil, sys
sys.path[:] = [entry for entry in sys.path + sys.argv[1:] if entry]
report = {{"names": []}}
for name, package in [("nki", "nki"), ("nrtpy", "nrtpy"), ("neuronxcc", "neuronx-cc")]:
    try:
        import numpy
        module = importlib.import_module(name)
        if name == "nrtpy" and not hasattr(module, "NrtpyModel"):
            raise ImportError("{_OTHER_NRTPY}")
        version = getattr(module, "__version__", None) or importlib.metadata.version(package)
        report[name] = [str(version), ""]
    except importlib.metadata.PackageNotFoundError:
        report[name] = ["unknown", ""]
    except BaseException as error:
        report[name] = ["", type(error).__name__ + ": " + str(error).strip().split("\\n")[0]]
for name in ("", ".language", ".isa", ".compiler", ".collectives", ".lnc", ".dtype", ".typing"):
    with contextlib.suppress(Exception):
        module, label = importlib.import_module("nki" + name), name[1:] or "nki"
        parts = [part.name for part in pkgutil.iter_modules(getattr(module, "__path__", []))]
        for owner, value in [(label, module), *vars(module).items()]:
            members = dir(value) + parts * (value is module)
            report["names"] += [owner + "." + each for each in members if each[0] != "_"]
print("\\n{_REPORT_MARK}" + json.dumps(report))
"""


@dataclass(frozen=True)
class Sdk:
    """One Python environment, and what became of importing the SDK's packages there."""

    python: str
    import_path: str = ""  # where `nki` is, if that Python might not find it unaided
    version: str = ""  # of nki
    problem: str = ""  # empty if `nki` is usable
    compiler_version: str = ""
    nrtpy_error: str = ""  # empty if it imports
    # What its modules and their values hold, as in "language.add" and "engine.vector".
    names: frozenset[str] = field(default=frozenset(), repr=False)

    @property
    def is_placeholder(self) -> bool:
        return self.problem == _PLACEHOLDER

    @property
    def nki_version(self) -> str:
        """Its own, even if it is newer than the emulator. If that is unusable, the newest known."""
        own = ".".join(map(str, _release(self.version)[:2]))
        return own if own in NKI_VERSIONS or is_newer(own) else NKI_VERSIONS[-1]

    @property
    def is_newer(self) -> bool:
        return is_newer(self.nki_version)

    @property
    def newer_notice(self) -> str:
        return (
            f"the SDK's NKI {self.nki_version} is newer than this workbench, whose emulator knows "
            f"NKI {NKI_VERSIONS[-1]}. On the SDK, its errors are only warnings"
        )

    @property
    def needs_nrtpy(self) -> bool:
        return _release(self.version) >= _FIRST_WITH_NRTPY

    def problem_with(self, nki_version: str | None) -> str:
        """Why it cannot run kernels of the legacy API, or else of `nki`. Empty if it can."""
        if nki_version != LEGACY:
            return self.problem
        release = _release(self.compiler_version)[:2]
        if not release or self.compiler_version.endswith("+emulator"):
            return f"AWS's {COMPILER}, which holds `neuronxcc.nki`, is not installed"
        if release > _LAST_LEGACY_COMPILER:
            return (
                f"{COMPILER} {self.compiler_version} is newer than 2.24 (Neuron SDK 2.29), the "
                "last to support `neuronxcc.nki`, and a later one was reported to return zeros"
            )
        return ""

    def device_problem(self, nki_version: str | None = None) -> str:
        """What it lacks to run a kernel on a device, and the cure."""
        if self.find_tool(COMPILER) is None:
            return f"{COMPILER} is not on PATH: {self.python} -m {INSTALL_COMMAND}"
        if nki_version != LEGACY and self.needs_nrtpy and self.nrtpy_error:
            return f"`import nrtpy` fails ({self.nrtpy_error}): {self.nrtpy_cure}"
        return ""

    @property
    def nrtpy_cure(self) -> str:
        if self.needs_nrtpy and re.search(f"No module named|{_OTHER_NRTPY}", self.nrtpy_error):
            # It must match the runtime. Without a bound, pip may take PyPI's unrelated 0.0.1.
            runtime = next(Path(LIBRARY_FOLDER).glob("libnrt.so.*.*.*"), None)
            wanted = f"=={'.'.join(runtime.name.split('.')[2:5])}.*" if runtime else ">=2"
            return f'{self.python} -m pip install "nrtpy{wanted}" --extra-index-url {_INDEX}'
        return f"install aws-neuronx-runtime-lib, which puts libnrt in {LIBRARY_FOLDER}"

    def find_tool(self, *names: str) -> str | None:
        found = (shutil.which(name, path=search_paths(self.python)["PATH"]) for name in names)
        return next((os.path.abspath(tool) for tool in found if tool), None)


def search_paths(python: str) -> dict[str, str]:
    """What the image's login profile would set. Jupyter as a service and SSM read no profile."""
    folders = {
        "PATH": [os.path.dirname(python), variable("PATH") or os.defpath, TOOLS_FOLDER],
        "LD_LIBRARY_PATH": [variable("LD_LIBRARY_PATH") or "", LIBRARY_FOLDER],
    }
    return {name: os.pathsep.join(filter(None, parts)) for name, parts in folders.items()}


def imported_aws_nki() -> bool:
    """Whether `import nki` gives AWS's package in this process. Ours has no file."""
    return getattr(sys.modules.get("nki"), "__dict__", {}).get("__file__") is not None


def find_sdk(nki_version: str | None = None) -> Sdk | None:
    """The best usable SDK for that API. Beside a chip, one that can drive it comes first."""
    first = None
    for sdk in starmap(try_imports, _pythons()):  # each takes seconds, so only in its turn
        if not sdk.problem_with(nki_version):
            if not (find_devices().chips and sdk.device_problem(nki_version)):
                return sdk
            first = first or sdk
    return first


def require_sdk(user: str, nki_version: str | None = None) -> Sdk:
    """`user` is what needs it, such as "the simulator runner"."""
    if sdk := find_sdk(nki_version):
        return sdk
    reasons = "; ".join(f"in {sdk.python}, {sdk.problem_with(nki_version)}" for sdk in survey())
    _installed_versions.cache_clear()
    try_imports.cache_clear()  # so that a repair takes effect without a restart
    raise ValueError(
        f"{user} needs AWS's Neuron SDK, and none is usable: {reasons}. Set "
        f"{SDK_PYTHON_VARIABLE} to a Python that has it, or use the emulator. "
        "`workbench doctor` says how to install it"
    )


def default_nki_version(env: Environment | None = None, tried: bool = False) -> str:
    """WORKBENCH_NKI_VERSION, else the installed SDK's, else the newest.

    Unless it is to be `tried`, an SDK that lists its version is not imported, which is slow.
    """
    name = "WORKBENCH_NKI_VERSION"
    if chosen := variable(name, env):
        return checked_version(name, chosen, NKI_VERSIONS)
    python = "" if tried else next(_pythons(), ("", ""))[0]
    folders = Path(python).parent.parent.glob("lib/python3*/site-packages") if python else ()
    if listed := max((_installed_versions(packages)[0] for packages in folders), default=()):
        return Sdk(python, version=".".join(map(str, listed))).nki_version
    return sdk.nki_version if (sdk := find_sdk()) else NKI_VERSIONS[-1]


def survey() -> list[Sdk]:
    """Every environment that may hold the SDK, or this one if there is none."""
    return list(starmap(try_imports, _pythons())) or [try_imports(sys.executable, "")]


def _pythons() -> Iterator[tuple[str, str]]:
    """Best first, each with the folder of its `nki`, if it might not find that unaided."""
    if named := variable(SDK_PYTHON_VARIABLE):
        named = os.path.expanduser(named)
        if os.path.isdir(named):
            named = os.path.join(named, "bin", "python")
        # Not resolved: a virtual environment's Python is a link to one without its packages.
        yield os.path.abspath(shutil.which(named) or named), ""
        return
    if imported_aws_nki():
        yield sys.executable, str(Path(sys.modules["nki"].__path__[0]).parent)
    elif _installed_versions(_OWN_PACKAGES)[2]:  # the compiler's
        yield sys.executable, ""
    found = map(Path, sorted(glob.glob(f"{IMAGE_ENVIRONMENTS}/lib/python3*/site-packages")))
    for packages in sorted(found, key=_installed_versions, reverse=True):
        if any(_installed_versions(packages)):
            yield str(packages.parents[2] / "bin" / "python"), ""


@functools.cache
def _installed_versions(packages: Path) -> list[tuple[int, ...]]:
    """Of nki, nrtpy and the compiler. Each is empty if that package is absent."""
    return [
        max((_release(info.stem.partition("-")[2]) for info in packages.glob(folder)), default=())
        for folder in ("nki-*.dist-info", "nrtpy-*.dist-info", "neuronx_cc-*.dist-info")
    ]


@functools.cache
def try_imports(python: str, import_path: str) -> Sdk:
    try:
        done = subprocess.run(
            [python, "-c", _TRY_IMPORTS, import_path],
            env=os.environ | search_paths(python),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout_seconds(),
        )
    except OSError as error:
        return Sdk(python, problem=f"Python does not start ({error.strerror})")
    except subprocess.TimeoutExpired as error:  # not a verdict, which would be remembered
        raise ValueError(
            f"`import nki` did not end within {error.timeout:g} s in {python}. From a cold disk "
            f"that can take minutes: try again, or raise {TIMEOUT_VARIABLE}"
        ) from None
    _, mark, text = done.stdout.rpartition(_REPORT_MARK)
    if not mark:
        return Sdk(python, problem=f"`import nki` ended Python with status {done.returncode}")
    report = json.loads(text.splitlines()[0])
    version, compiler, nrtpy_error = report["nki"][0], report["neuronxcc"][0], report["nrtpy"][1]
    problem, names = _problem(*report["nki"]), frozenset(report["names"])
    return Sdk(python, import_path, version, problem, compiler, nrtpy_error, names)


def _problem(version: str, error: str) -> str:
    if "WRONG PACKAGE" in error:
        return _PLACEHOLDER
    if "No module named 'nki'" in error or version.endswith("+emulator"):
        return _ABSENT
    if error:
        return f"`import nki` fails ({error})"
    if () < _release(version) < _release(NKI_VERSIONS[0]):
        return f"NKI {version} is older than {NKI_VERSIONS[0]} (Neuron SDK 2.29)"
    return ""


def _release(version: str) -> tuple[int, ...]:
    """Its release's numbers. There are none if the version is missing or unknown."""
    try:
        return Version(version).release
    except InvalidVersion:
        return ()

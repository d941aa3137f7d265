"""Copies a built-in's device code, and the host code that it needs, into a package of its own.

The device code goes as it is into `device/`. Every other module that is reached goes into `host/`,
with its imports made relative. So those modules may import only NumPy and others like themselves.
"""

import importlib.metadata
import re
from pathlib import Path

from workbench.core.process.files import write_tree
from workbench.core.release import __version__

_ROOT = Path(__file__).parent.parent
_IMPORT = re.compile(r"^from workbench\.([\w.]+) import", re.MULTILINE)

# For each package: what it offers, by the module that has it.
_PUBLIC = {
    "rng": {
        "kernels.rng": "bits, dropout, gumbel, load, normal, round, uniform",
        "operations.random.standalone": "rand, randbits, randn",
        "operations.random.states": "state",
    },
    "segment_sum": {
        "operations.segment_sum.configs": "Batched, Blocked, OneHot, Presorted, Sorted",
        "operations.segment_sum.standalone": "segment_max, segment_mean, segment_min, segment_sum",
    },
    "gemm": {"operations.gemm.standalone": "gemm"},
}


def export(name: str, folder: Path) -> Path:
    """Write `folder/name`, whole or not at all."""
    package, files = folder / name, _files(name)
    if package.exists():
        if all(
            (package / path).is_file() and (package / path).read_bytes() == text
            for path, text in files.items()
        ):
            return package
        raise FileExistsError(f"{package} exists and differs. Move it away, or use another folder")
    folder.mkdir(parents=True, exist_ok=True)
    write_tree(package, files)
    return package


def _files(name: str) -> dict[str, bytes]:
    files = {
        f"device/{file.name}": file.read_text("utf-8")
        for file in (_ROOT / "kernels" / name).glob("*.py")
    }
    files["LICENSE"] = _licence()
    files["host/__init__.py"] = '"""Runs on the host, and prepares the kernels\' arguments."""\n'

    def relative(source: str, to_top: str) -> str:
        return _IMPORT.sub(lambda found: f"from {to_top}{place(found[1])} import", source)

    def place(module: str) -> str:
        if module.startswith("kernels."):
            return module.replace(f"kernels.{name}", "device")
        own = module.rpartition(".")[2]
        if (path := f"host/{own}.py") not in files:
            source = _ROOT.joinpath(*module.split(".")).with_suffix(".py").read_text("utf-8")
            files[path] = relative(source, "..")
        return f"host.{own}"

    files["__init__.py"] = relative(_front_page(name), ".")
    return {path: text.encode() for path, text in files.items()}


def _front_page(name: str) -> str:
    public = _PUBLIC[name]
    imports = "".join(
        f"from workbench.{module} import {names}\n" for module, names in public.items()
    )
    return (
        f'"""`{name}` from nki-workbench {__version__}, under the Apache License 2.0.\n\n'
        "It needs only `nki` and NumPy. It has run on an emulator, and never on a device.\n"
        f'"""\n\n{imports}\n__all__ = {sorted(", ".join(public.values()).split(", "))}\n'
    )


def _licence() -> str:
    """A checkout has it at its top, and an installed package among its metadata."""
    if (_ROOT.parent / "pyproject.toml").is_file() and (_ROOT.parent / "LICENSE").is_file():
        return (_ROOT.parent / "LICENSE").read_text("utf-8")
    if text := importlib.metadata.distribution("nki-workbench").read_text("licenses/LICENSE"):
        return text
    raise FileNotFoundError("this installation of nki-workbench lacks its LICENSE: reinstall it")

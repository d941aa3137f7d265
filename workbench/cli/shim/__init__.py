"""Add a small typed `nki` to this environment, for imports, editors and type checkers.

Then `import nki` and `import neuronxcc.nki` give the emulator without `import workbench` before
them. Run it again after upgrading the workbench. It refuses where AWS's package is installed.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

from workbench.cli.shim.stubs import stub_files
from workbench.core.process.files import replacing, write_tree
from workbench.core.process.user_code import package_of
from workbench.emulator.frontends.table import APIS
from workbench.runners.nki_module import modules_of

# A folder of its own, named in a .pth file. Python looks there last, so a package of AWS's that is
# installed later comes first, and removing the shim cannot touch it.
_FOLDER = "_nki_workbench_shim"
_PACKAGE = '''"""Written by `workbench shim`. `workbench shim --remove` takes it away."""

from workbench.cli.shim import stand_in

stand_in(__name__)
'''


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", action="store_true", help="take the shim away again")


def run(arguments: argparse.Namespace) -> int:
    site = Path(sysconfig.get_path("purelib"))
    folder, pointer = site / _FOLDER, site / f"{_FOLDER}.pth"
    if arguments.remove:
        present = folder.exists() or pointer.exists()
        pointer.unlink(missing_ok=True)
        if folder.exists():
            shutil.rmtree(folder)
        print(f"Removed the shim from {site}" if present else f"There is no shim in {site}")
        return 0
    write_tree(folder, {name: text.encode() for name, text in _files().items()})
    with replacing(pointer) as file:
        file.write(f"{_FOLDER}\n".encode())
    print(f"Added {' and '.join(api.package for api in APIS)}, with type stubs, to {site}")
    return 0


def _files() -> dict[str, str]:
    files: dict[str, str] = {}
    for api in APIS:
        package = package_of(api.package)
        _refuse_beside_another(package)
        files |= stub_files(modules_of(package), api.front_end.tensor_type)
        files |= {f"{package}/__init__.py": _PACKAGE, f"{package}/py.typed": ""}
    return files


def _refuse_beside_another(package: str) -> None:
    spec = PathFinder.find_spec(package, [at for at in sys.path if Path(at).name != _FOLDER])
    if spec and spec.origin:  # a mere folder of that name has none, and hides nothing
        raise ValueError(
            f"{package} is already installed, at {spec.origin}, so the shim would never be used. "
            "If that is AWS's package, you need no shim. If it is PyPI's placeholder, uninstall it"
        )


def stand_in(package: str) -> None:
    """Put the emulator in the place of a shim's package. Installed shims call this by name."""
    sys.modules.update(modules_of(package))

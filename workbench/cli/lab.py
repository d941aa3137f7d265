"""Copy the notebooks to a folder of yours, and open them in JupyterLab.

A notebook that is already there is never replaced.
"""

import argparse
import os
import sys
from pathlib import Path

from workbench.core.process.files import replacing
from workbench.display.bundled_notebooks import bundled_notebooks


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, default="workbench-notebooks", help="default: ./%(default)s"
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("--no-browser", action="store_true", help="print the address instead")
    parser.add_argument(
        "--jupyter",
        nargs=argparse.REMAINDER,
        default=[],
        help="pass the rest of the line to JupyterLab, as in --jupyter --port=8890",
    )


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.folder.expanduser().resolve()
    notebooks = bundled_notebooks()
    _copy(notebooks, folder)
    if arguments.copy_only:
        return 0
    command = [sys.executable, "-m", "jupyterlab", str(folder / notebooks[0].name)]
    if arguments.no_browser:
        command.append("--no-browser")
    command += arguments.jupyter
    # JupyterLab serves the folder that it starts in, and takes over this process and its signals.
    os.chdir(folder)
    os.execv(sys.executable, command)


def _copy(notebooks: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    copied = 0
    for notebook in notebooks:
        theirs, ours = folder / notebook.name, notebook.read_bytes()
        if not os.path.lexists(theirs):
            with replacing(theirs) as file:
                file.write(ours)
            copied += 1
        elif not theirs.is_file() or theirs.read_bytes() != ours:
            print(f"kept your {theirs.name}; remove it to get a fresh copy")
    print(f"copied {copied} of {len(notebooks)} notebooks to {folder}", flush=True)

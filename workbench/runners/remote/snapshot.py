"""Packs the user's code as it is on disk, and nothing that was not meant to be shared."""

from __future__ import annotations

import io
import os
import re
import shutil
import subprocess
import tarfile
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 64 * 2**20
MAX_PACKED_BYTES = 8 * 2**20
MAX_FILES = 20_000

_CODE = (".py", ".ipynb")
_SET_UP = ("pyproject.toml", "setup.cfg", "pytest.ini", "requirements.txt", "README.md", "LICENSE")


class Snapshot(NamedTuple):
    archive: bytes
    files: int
    working_folder: str  # relative to the archive's root
    left_out: list[str]


def take_snapshot(folder: Path, command: Sequence[str], included: Sequence[Path] = ()) -> Snapshot:
    """What git tracks in the work tree around `folder`, or outside one the code in `folder`.

    Other files may hold secrets, so they go only if `command` names them or they are `included`.
    """
    top = _git(folder, "rev-parse", "--show-toplevel")
    root = Path(top.removesuffix("\n")) if top else folder
    if top:
        others = set(_known_to_git(root, "--others", "--exclude-standard"))
        chosen = set(_known_to_git(root, "--cached"))
    else:
        others = set(_visible(root))
        chosen = {file for file in others if file.suffix in _CODE or file.name in _SET_UP}
    chosen.update(_named(command, folder, root))
    for path in (Path(os.path.normpath(folder / path)) for path in included):
        if not (path.exists() and path.is_relative_to(root)):
            raise ValueError(f"--include {path}: there is no such file or folder within {root}")
        chosen.update(_visible(path) if path.is_dir() else [path])
    sizes = {file: file.lstat().st_size for file in sorted(chosen)}
    if sum(sizes.values()) > MAX_BYTES or len(sizes) > MAX_FILES:
        raise _too_large(root, sizes, f"{MAX_BYTES >> 20} MiB in {MAX_FILES:,} files")

    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6) as archive:
        for file in sizes:
            archive.add(file, file.relative_to(root).as_posix(), recursive=False)
    if packed.tell() > MAX_PACKED_BYTES:
        raise _too_large(root, sizes, f"{MAX_PACKED_BYTES >> 20} MiB compressed")
    inside = folder.resolve().relative_to(root.resolve())
    left_out = sorted(file.relative_to(root).as_posix() for file in others - chosen)
    return Snapshot(packed.getvalue(), len(sizes), inside.as_posix(), left_out)


def _named(command: Sequence[str], folder: Path, root: Path) -> Iterator[Path]:
    """As in `run.py`, `--data=x.npy`, `test_k.py::test_a`, `-m job` or `sh -c "python a.py"`."""
    words = {word for part in command for word in (part, *re.split(r"[\s=;&|<>'\"]+|::", part))}
    words.update(f"{name.replace('.', '/')}.py" for flag, name in pairwise(command) if flag == "-m")
    paths = (Path(os.path.normpath(folder / word)) for word in words)
    return (path for path in paths if os.path.isfile(path) and path.is_relative_to(root))


def _git(folder: Path, *arguments: str) -> str | None:
    """Git's answer, or None outside a repository."""
    if not any((place / ".git").exists() for place in (folder, *folder.parents)):
        return None
    # Guessing instead would send files that the user has told git to ignore.
    if shutil.which("git") is None:
        raise OSError(f"{folder} is in a git repository, but git is not on PATH to list its files")
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
    if done.returncode:
        raise OSError(f"git could not list {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)


def _known_to_git(root: Path, *which: str) -> Iterator[Path]:
    listed = _git(root, "ls-files", "-z", *which) or ""
    for name in sorted(set(listed.split("\0")) - {""}):
        path = root / name
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():  # a submodule
            yield from [path] if "--others" in which else _known_to_git(path, *which)


def _visible(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and not (path / "pyvenv.cfg").exists():
            yield from _visible(path)


def _too_large(root: Path, sizes: dict[Path, int], limit: str) -> ValueError:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
    listed = ", ".join(f"{file.relative_to(root)} ({sizes[file] >> 10:,} KiB)" for file in largest)
    return ValueError(
        f"the code in {root} is over the limit of {limit}. Its largest files include {listed}. "
        "Move data out, and let the command fetch it"
    )

"""Files that are written whole or not at all, and scratch that is cleared even after a kill."""

import contextlib
import functools
import json
import os
import secrets
import shutil
import subprocess
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from inspect import signature
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, get_type_hints
from zipfile import BadZipFile

import msgspec

# The pipe closes without a line only if its writer died.
_WAIT_THEN_RUN = 'read -r _ || exec "$@"'


@contextlib.contextmanager
def if_killed(*command: str) -> Iterator[None]:
    """Run `command` if this process dies within the block, where no `finally` would."""
    if os.name != "posix":
        yield
        return
    arguments = ["/bin/sh", "-c", _WAIT_THEN_RUN, "sh", *command]
    watcher = subprocess.Popen(
        arguments, stdin=subprocess.PIPE, env={"PATH": os.defpath}, start_new_session=True
    )
    try:
        yield
    finally:
        watcher.communicate(b"\n")


def ending_with_us(process: int) -> contextlib.AbstractContextManager[None]:
    return if_killed("sh", "-c", f"kill -s KILL -- {process} 2>/dev/null")


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A private folder, by default among the temporary files, that does not outlast the block."""
    folder = Path(parent or tempfile.gettempdir(), f".workbench-{secrets.token_hex(6)}").absolute()
    with if_killed("rm", "-rf", str(folder)):
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder)


T = TypeVar("T")

# What decoders raise when the bytes are not what was written.
_DAMAGE = (
    BadZipFile, zlib.error, EOFError, OSError, RuntimeError,
    ValueError, TypeError, LookupError, ArithmeticError, AttributeError,
)  # fmt: skip


class UnreadableFile(ValueError):
    """A stored file is damaged, of another kind, or newer than this version can read."""


def check_header(header: object, kind: str, newest: int, path: str | os.PathLike[str]) -> None:
    if not isinstance(header, dict) or header.get("format") != kind:
        raise UnreadableFile(f"{path} is damaged, or is not an {kind} file")
    version = header.get("version")
    if type(version) is not int or version < 1:
        raise UnreadableFile(f"{path} is damaged: its format version is {version!r}")
    if version > newest:
        raise UnreadableFile(
            f"{path} was written by a newer workbench: its format is version {version}, and this "
            f"one reads up to version {newest}. Upgrade nki-workbench to open it"
        )


@contextlib.contextmanager
def naming_damage(path: str | os.PathLike[str], kind: str) -> Iterator[None]:
    """Around the decoding of a file that has been opened."""
    try:
        yield
    except UnreadableFile:
        raise
    except _DAMAGE as error:
        cause = f"{type(error).__name__}: {error}"
        raise UnreadableFile(f"{path} is damaged, or is not {kind} ({cause})") from None


@contextlib.contextmanager
def reading_json(path: str | os.PathLike[str], what: str, kind: str, newest: int) -> Iterator[Any]:
    """The record that `write_json` wrote. An error within the block counts as the file's damage."""
    content = users_path(path).read_bytes()
    with naming_damage(path, what):
        check_header(record := json.loads(content), kind, newest, path)
        yield record


def write_json(path: str | os.PathLike[str], kind: str, version: int, **fields: Any) -> None:
    record = {"format": kind, "version": version, **fields}
    with replacing(path) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def from_record(kind: type[T], record: object, **built: Any) -> T:
    """An instance whose fields are the record's, apart from `built`. Each must be of its type."""
    checked = msgspec.convert(record, _schema(kind, *built))  # type: ignore[arg-type]
    return kind(**msgspec.structs.asdict(checked), **built)


@functools.cache
def _schema(kind: type, *apart: str) -> type[msgspec.Struct]:
    """It has no defaults, as a field that a file lacks is damage."""
    hints = get_type_hints(kind)
    fields = [(name, hints[name]) for name in signature(kind).parameters if name not in apart]
    return msgspec.defstruct(kind.__name__, fields)


def users_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded, as no shell has done that for a call in a notebook."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"a file's path must be a string or a Path, not {type(path).__name__}")
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has ended without an error."""
    final = Path(os.path.realpath(users_path(path)))
    if not final.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {final.parent}")
    if final.exists() and not final.is_file():
        raise OSError(f"cannot write {path}: it exists and is not a regular file")
    # A rename would replace a read-only file, and a refusal would name the draft.
    for needed in filter(Path.exists, (final.parent, final)):
        if not os.access(needed, os.W_OK):
            raise PermissionError(f"cannot write {path}: {needed} is read-only")
    with scratch_folder(final.parent) as scratch:
        draft = scratch / final.name
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if final.exists():
            shutil.copymode(final, draft)
        draft.replace(final)


def write_tree(folder: Path, files: Mapping[str, bytes]) -> None:
    """Put a folder of these files in the place of `folder`, whole or not at all."""
    with scratch_folder(folder.parent) as scratch:
        for name, content in files.items():
            (scratch / "new" / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / "new" / name).write_bytes(content)
        if folder.exists():
            folder.rename(scratch / "old")
        (scratch / "new").rename(folder)

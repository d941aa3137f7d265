"""The stages of `workbench remote`: send the code, run, bring back all that it printed."""

import base64
import contextlib
import io
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tarfile
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, TextIO

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoRegionError

from workbench.core.platform.installed_sdk import IMAGE_ENVIRONMENTS, LIBRARY_FOLDER, TOOLS_FOLDER
from workbench.core.process.progress import say
from workbench.core.text import counted
from workbench.runners.remote.instance import STEP_SECONDS, Channel, find_instance, running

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


OWN_ENVIRONMENT = "/opt/workbench"
TIMED_OUT = 124  # the status that `timeout` gives

# `timeout` leads a process group of its own, so its id reaches all that the command started.
# SSM reads no login profile. The environment with the most of the SDK ends up first on PATH.
_SCRIPT = """\
job=$PWD
echo $$ > pid
for package in neuronxcc nki nrtpy; do
    for sdk in {image}/lib/python3*/site-packages/$package; do
        [ -d "$sdk" ] && PATH="${{sdk%/lib/*}}/bin:$PATH"
    done
done
export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{libraries}"
export PATH="{own}/bin:$PATH:{tools}" HOME="${{HOME:-/root}}"
export PYTHONPATH="$job/code:$job/code/src" PYTHONUNBUFFERED=1
mkdir -p {folder} && cd {folder} && exec timeout --kill-after=10 {seconds} {command}
"""
_END_COMMAND = 'if [ -s pid ]; then kill -s KILL -- "-$(cat pid)" 2>/dev/null; rm pid; fi'


class RemoteCommand:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._folder = f'"${{TMPDIR:-/var/tmp}}"/workbench-{secrets.token_hex(8)}'

    def send(self, snapshot: Snapshot, command: Sequence[str], seconds: int) -> None:
        say(f"sending {snapshot.files:,} files ({len(snapshot.archive) / 1024:,.0f} KiB)")
        script = _SCRIPT.format(
            image=IMAGE_ENVIRONMENTS,
            own=OWN_ENVIRONMENT,
            tools=TOOLS_FOLDER,
            libraries=LIBRARY_FOLDER,
            folder=shlex.quote(f"code/{snapshot.working_folder}"),
            seconds=seconds,
            command=shlex.join(command),
        )
        self._channel.run("making a folder", f"mkdir -m 700 {self._folder}")
        self._channel.upload(snapshot.archive, f"{self._folder}/code.tgz")
        # Encoded, because SSM would expand a {{...}} in the user's arguments.
        encoded = base64.b64encode(os.fsencode(script)).decode()
        self._in_folder(
            "unpacking the code",
            f"echo {encoded} | base64 -d > run.sh && mkdir code && tar -xozf code.tgz -C code",
        )

    def run(self, seconds: int) -> int:
        """Run the command, print its output here, and return its exit status."""
        script = f"sh run.sh < /dev/null > stdout 2> stderr; echo $?; {_END_COMMAND}"
        start = time.monotonic()
        try:
            status = int(self._in_folder("running the command", script, seconds + STEP_SECONDS))
        except (KeyboardInterrupt, OSError):
            self._salvage()
            raise
        timed_out = status in (TIMED_OUT, 128 + 9) and time.monotonic() - start >= seconds
        self._print_output()
        if timed_out:
            say(f"the command was ended after {seconds} s; --timeout allows more")
        return TIMED_OUT if timed_out else status

    def close(self) -> None:
        try:
            script = f"if cd {self._folder}; then {_END_COMMAND}; cd /; rm -rf {self._folder}; fi"
            self._channel.run("cleaning up", script)
        except (OSError, BotoCoreError, ClientError) as error:
            say(f"{self._folder} may be left on the instance: {error}")

    def _salvage(self) -> None:
        try:
            say("ending the command, and fetching its output so far")
            self._in_folder("ending the command", f"{_END_COMMAND}; touch stdout stderr")
            self._print_output()
        except (OSError, BotoCoreError, ClientError) as error:
            say(f"the output could not be fetched: {error}")

    def _print_output(self) -> None:
        self._in_folder("packing the output", "tar -czf output.tgz stdout stderr")
        packed = io.BytesIO(self._channel.download(f"{self._folder}/output.tgz"))
        with tarfile.open(fileobj=packed) as archive:
            for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
                if member := archive.extractfile(name):
                    _write(stream, member.read())

    def _in_folder(self, what: str, script: str, seconds: int = STEP_SECONDS) -> str:
        return self._channel.run(what, f"cd {self._folder} || exit\n{script}", seconds)


def _write(stream: TextIO, data: bytes) -> None:
    stream.flush()
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:
        stream.write(data.decode(errors="replace"))
    stream.flush()


# Sending code takes many requests in a row, which SSM may throttle.
_RETRIES = Config(retries={"mode": "standard", "max_attempts": 8})
_MOST_NAMED = 20
_PASSES = ("the cold pass", "the warm pass")


def run_remotely(request: Namespace) -> int:
    """`request` has the options of `workbench remote`."""
    snapshot = take_snapshot(Path.cwd(), request.command, request.include)
    if left_out := snapshot.left_out:
        names = ", ".join(left_out[:_MOST_NAMED]) + (", ..." if left_out[_MOST_NAMED:] else "")
        say(
            f"leaving out {counted(len(left_out), 'file')} that git does not track: {names}. "
            "To send one, use git add or --include"
        )
    try:
        session = boto3.Session(region_name=request.region, profile_name=request.profile)
        ec2, ssm = (session.client(service, config=_RETRIES) for service in ("ec2", "ssm"))
        instance = find_instance(ec2, request.name)
        with running(ec2, instance, request.keep_running):
            say(f"waiting for SSM on {instance}")
            channel = Channel(ssm, instance)
            channel.wait_until_online()
            with contextlib.closing(RemoteCommand(channel)) as command:
                command.send(snapshot, request.command, request.timeout)
                for label in _PASSES if request.warm else ["the command"]:
                    say(f"running {label}")
                    if status := command.run(request.timeout):
                        return status
                return 0
    except NoRegionError:
        raise ValueError("no AWS region is set: pass --region, or set AWS_DEFAULT_REGION") from None
    except (BotoCoreError, ClientError) as error:
        raise OSError(f"AWS: {error}") from None

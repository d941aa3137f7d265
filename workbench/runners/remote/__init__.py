"""The stages of `workbench remote`: send the code, run, bring back all that it printed."""

from __future__ import annotations

import base64
import contextlib
import io
import os
import secrets
import shlex
import sys
import tarfile
import time
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoRegionError

from workbench.core.platform.installed_sdk import IMAGE_ENVIRONMENTS, LIBRARY_FOLDER, TOOLS_FOLDER
from workbench.core.process.progress import say
from workbench.core.text import counted
from workbench.runners.remote.instance import STEP_SECONDS, Channel, find_instance, running
from workbench.runners.remote.snapshot import Snapshot, take_snapshot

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

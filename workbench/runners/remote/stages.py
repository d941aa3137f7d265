"""The stages of `workbench remote`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoRegionError

from workbench.core.text import counted
from workbench.runners.remote.channel import Channel
from workbench.runners.remote.command import RemoteCommand
from workbench.runners.remote.instance import find_instance, running
from workbench.runners.remote.snapshot import Snapshot, take_snapshot
from workbench.runners.remote.waiting import say

# Sending code takes many requests in a row, which SSM may throttle.
_RETRIES = Config(retries={"mode": "standard", "max_attempts": 8})
_MOST_NAMED = 20


@dataclass(frozen=True)
class Request:
    name: str
    command: Sequence[str]
    seconds: int
    warm: bool
    keep_running: bool
    region: str | None
    profile: str | None
    included: Sequence[Path]


def run_remotely(request: Request) -> int:
    snapshot = take_snapshot(Path.cwd(), request.command, request.included)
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
            return _run_command(RemoteCommand(channel), snapshot, request)
    except NoRegionError:
        raise ValueError("no AWS region is set: pass --region, or set AWS_DEFAULT_REGION") from None
    except (BotoCoreError, ClientError) as error:
        raise OSError(f"AWS: {error}") from None


def _run_command(command: RemoteCommand, snapshot: Snapshot, request: Request) -> int:
    try:
        say(f"sending {snapshot.files:,} files ({len(snapshot.archive) / 1024:,.0f} KiB)")
        command.send(snapshot, request.command, request.seconds)
        for label in ("the cold pass", "the warm pass") if request.warm else ("the command",):
            say(f"running {label}")
            if status := command.run(request.seconds):
                return status
        return 0
    finally:
        command.remove()

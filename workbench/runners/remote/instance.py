"""Finds an EC2 instance, and keeps it running for no longer than it is needed."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from workbench.core.arguments import suggest
from workbench.runners.remote.waiting import say, wait_for

STATE_SECONDS = 900.0
_PATIENCE = {"Delay": 3, "MaxAttempts": int(STATE_SECONDS / 3)}

_ALIVE = ["pending", "running", "stopping", "stopped"]
_ENDING_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def find_instance(ec2: Any, name: str) -> str:
    # Matched here, because EC2's own filter takes * and ? in a name as wildcards.
    filters = [
        {"Name": "tag-key", "Values": ["Name"]},
        {"Name": "instance-state-name", "Values": _ALIVE},
    ]
    pages = ec2.get_paginator("describe_instances").paginate(Filters=filters)
    names = {
        instance["InstanceId"]: tag["Value"]
        for instance in pages.search("Reservations[].Instances[]")
        for tag in instance["Tags"]
        if tag["Key"] == "Name"
    }
    matches = sorted(instance for instance, its_name in names.items() if its_name == name)
    region = ec2.meta.region_name
    if not matches:
        raise ValueError(
            f"no instance in {region} has the Name tag {name!r}"
            + (suggest(name, names.values()) or "; --region chooses another region")
        )
    if len(matches) > 1:
        raise ValueError(
            f"{len(matches)} instances in {region} have the Name tag {name!r} "
            f"({', '.join(matches)}): give the one that you mean a name of its own"
        )
    return matches[0]


@contextlib.contextmanager
def running(ec2: Any, instance: str, keep_running: bool) -> Iterator[None]:
    """Start the instance if it is stopped, and then stop it however the block ends."""
    started = False
    with _signals_handled_by(signal.default_int_handler):
        try:
            described = ec2.describe_instances(InstanceIds=[instance])["Reservations"][0]
            if described["Instances"][0]["State"]["Name"] in ("stopping", "stopped"):
                _wait_until(ec2, instance, "stopped")
                say(f"starting {instance}")
                started = True  # before the request, which may succeed although it is interrupted
                change = ec2.start_instances(InstanceIds=[instance])["StartingInstances"][0]
                started = change["PreviousState"]["Name"] == "stopped"
            _wait_until(ec2, instance, "running")
            yield
        finally:
            if started and keep_running:
                say(f"{instance} is left running, and is billed until you stop it")
            elif started:
                _stop(ec2, instance)


def _wait_until(ec2: Any, instance: str, state: str) -> None:
    ec2.get_waiter(f"instance_{state}").wait(InstanceIds=[instance], WaiterConfig=_PATIENCE)


def _stop(ec2: Any, instance: str) -> None:
    stop = partial(ec2.stop_instances, InstanceIds=[instance])
    # A second Ctrl-C must not leave the instance running, and neither must a closed terminal.
    with _signals_handled_by(signal.SIG_IGN):
        with contextlib.suppress(OSError):
            say(f"stopping {instance}")
        try:
            # An instance cannot be stopped while it is starting.
            wait_for(stop, STATE_SECONDS, "EC2 still refuses", "IncorrectInstanceState")
        except (BotoCoreError, ClientError, TimeoutError) as error:
            raise OSError(
                f"{instance} could not be stopped and is STILL BILLED ({error}). Run: aws ec2 "
                f"stop-instances --region {ec2.meta.region_name} --instance-ids {instance}"
            ) from None


@contextlib.contextmanager
def _signals_handled_by(handler: Any) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    # A signal that is already ignored, as under nohup, stays so.
    signals = [
        s for s in _ENDING_SIGNALS if in_main_thread and signal.getsignal(s) != signal.SIG_IGN
    ]
    previous = {number: signal.signal(number, handler) for number in signals}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)

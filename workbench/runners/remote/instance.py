"""An EC2 instance: running for no longer than it is needed, and reached through SSM alone."""

import base64
import contextlib
import hashlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from workbench.core.arguments import suggest
from workbench.core.process.progress import say

T = TypeVar("T")

FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 5.0


def wait_for(look: Callable[[], T | None], seconds: float, failure: str, despite: str = "") -> T:
    """What `look` returns, once that is anything, for the waits that boto3 has no waiter for.

    `despite` is the code of an error of AWS's that only means "not yet".
    """
    deadline, pause = time.monotonic() + seconds, FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        try:
            if found := look():
                return found
        except ClientError as error:
            if error.response["Error"]["Code"] != despite:
                raise
        time.sleep(pause)
        pause = min(pause * 1.5, LONGEST_PAUSE_SECONDS)
    raise TimeoutError(f"after {seconds:g} s, {failure}")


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


AGENT_SECONDS = 600.0
STEP_SECONDS = 120

# Bytes a command. In base64 they stay below SSM's 64 KB a request and 24,000 characters of output.
UPLOAD_BYTES = 42_000
DOWNLOAD_BYTES = 17_400

_AT_ONCE = 10
_UNFINISHED = ("Pending", "InProgress", "Delayed", "Cancelling")


class Channel:
    """Paths are words of shell script. They are ours, never the user's text."""

    def __init__(self, ssm: Any, instance: str) -> None:
        self._ssm = ssm
        self._instance = instance

    def wait_until_online(self) -> None:
        def online() -> bool:
            filters = [{"Key": "InstanceIds", "Values": [self._instance]}]
            listed = self._ssm.describe_instance_information(Filters=filters)
            return any(i["PingStatus"] == "Online" for i in listed["InstanceInformationList"])

        failure = (
            f"the SSM agent of {self._instance} is not online. The instance needs a role with "
            "AmazonSSMManagedInstanceCore, and a route to SSM's endpoints"
        )
        wait_for(online, AGENT_SECONDS, failure)

    def run(self, what: str, script: str, seconds: int = STEP_SECONDS) -> str:
        """The script's output. `what` names it in errors."""
        return self._output(what, self._send(what, script, seconds), seconds)

    def upload(self, data: bytes, path: str) -> None:
        pieces = [data[at : at + UPLOAD_BYTES] for at in range(0, len(data), UPLOAD_BYTES)]
        scripts = [
            f"base64 -d > {path}.{number:06} <<'END-'\n{base64.encodebytes(piece).decode()}END-"
            for number, piece in enumerate(pieces)
        ]
        self._run_all("sending the code", scripts)
        joined = f"cat {path}.?????? > {path} && rm {path}.?????? && sha256sum < {path}"
        self._verify(data, self.run("joining the code", joined))

    def download(self, path: str) -> bytes:
        facts = self.run("sizing the output", f"wc -c < {path} && sha256sum < {path}")
        size, digest, *_ = facts.split()
        scripts = [
            f"tail -c +{at + 1} {path} | head -c {DOWNLOAD_BYTES} | base64"
            for at in range(0, int(size), DOWNLOAD_BYTES)
        ]
        data = b"".join(map(base64.b64decode, self._run_all("fetching the output", scripts)))
        self._verify(data, digest)
        return data

    def _verify(self, data: bytes, digest: str) -> None:
        if not digest.startswith(hashlib.sha256(data).hexdigest()):
            raise OSError(f"a file was damaged on its way to or from {self._instance}: run again")

    def _run_all(self, what: str, scripts: Sequence[str]) -> list[str]:
        outputs = []
        for first in range(0, len(scripts), _AT_ONCE):
            sent = [self._send(what, s, STEP_SECONDS) for s in scripts[first : first + _AT_ONCE]]
            outputs += [self._output(what, command, STEP_SECONDS) for command in sent]
        return outputs

    def _send(self, what: str, script: str, seconds: int) -> str:
        send = partial(
            self._ssm.send_command,
            InstanceIds=[self._instance],
            DocumentName="AWS-RunShellScript",
            Comment=f"workbench remote: {what}",
            TimeoutSeconds=int(max(AGENT_SECONDS, 30)),
            Parameters={"commands": [script], "executionTimeout": [str(seconds)]},
        )
        failure = f"SSM takes no command for {self._instance}"
        # "Online" can be left over from before a restart.
        return wait_for(send, AGENT_SECONDS, failure, "InvalidInstanceId")["Command"]["CommandId"]

    def _output(self, what: str, command: str, seconds: int) -> str:
        def ended() -> dict[str, Any] | None:
            reply = self._ssm.get_command_invocation(CommandId=command, InstanceId=self._instance)
            return None if reply["Status"] in _UNFINISHED else reply

        failure = f"SSM has no result of {what}"
        reply = wait_for(ended, seconds + AGENT_SECONDS, failure, "InvocationDoesNotExist")
        if reply["Status"] != "Success":
            said = reply.get("StandardErrorContent", "").strip()
            ending = reply.get("StatusDetails") or reply["Status"]
            raise OSError(f"{what} on {self._instance} ended as {ending}. {said}".strip())
        return reply["StandardOutputContent"]

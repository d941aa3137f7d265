"""Shell scripts and files, to and from an instance, through SSM Run Command alone."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from workbench.runners.remote.waiting import wait_for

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

"""Run a command on an EC2 instance, against the code in the current folder.

Usage: workbench remote --name TAG [--warm] -- COMMAND [ARGUMENT...]. A stopped instance is
started, and stopped again afterwards. The exit status is the command's, or 124 at the timeout.
"""

import argparse
import importlib.util
import shlex
from importlib import resources
from pathlib import Path
from typing import Any

from workbench.core.arguments import integer

MAX_SECONDS = 47 * 3600  # SSM ends any command after 48 hours
MAX_COMMAND_BYTES = 30_000


class _PrintTemplate(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(resources.files("workbench.runners.remote").joinpath("instance.yaml").read_text())
        parser.exit()


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--name", required=True, metavar="TAG", help="the instance's Name tag")
    add("--warm", action="store_true", help="run the command twice: cold, then with warm caches")
    add("--keep-running", action="store_true", help="do not stop an instance that this started")
    add("--timeout", type=int, default=3600, metavar="SECONDS", help="for each pass (default 3600)")
    add("--include", type=Path, action="append", default=[], metavar="PATH", help="send this too")
    add("--region", help="default: your AWS configuration's")
    add("--profile", help="default: your AWS configuration's")
    add("--template", action=_PrintTemplate, nargs=0, help="print a CloudFormation template")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="no shell expands it")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command or not command[0]:
        raise ValueError("give a command after --, such as: -- pytest -m neuron")
    if len(shlex.join(command).encode(errors="replace")) > MAX_COMMAND_BYTES:
        raise ValueError(f"the command is over {MAX_COMMAND_BYTES:,} bytes: put it in a script")
    integer("--timeout", arguments.timeout, 1, MAX_SECONDS)
    if importlib.util.find_spec("boto3") is None:
        raise ValueError("`workbench remote` needs boto3: pip install 'nki-workbench[remote]'")

    from workbench.runners.remote import run_remotely

    arguments.command = command
    return run_remotely(arguments)

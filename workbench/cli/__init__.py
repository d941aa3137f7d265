"""The `workbench` command. Each file here is a subcommand, with `configure` and `run`."""

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

from workbench.core.process.progress import say
from workbench.core.release import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("workbench", description="Run, check and time NKI kernels.")
    parser.add_argument("--version", action="version", version=f"workbench {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(found.name, help=summary, description=module.__doc__)
        module.configure(command)
        command.set_defaults(subcommand=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.subcommand(arguments)
    except (ValueError, OSError) as error:
        say(error)
        return 2
    except KeyboardInterrupt:
        return 130

"""Run notebooks with parameters, into a folder of HTML pages with an index.

A notebook that fails keeps its output up to the failure, and makes the exit status 1.
"""

import argparse
import signal
from pathlib import Path

from workbench.core.arguments import integer
from workbench.display.bundled_notebooks import bundled_notebooks


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "notebooks", nargs="*", metavar="NOTEBOOK",
        help="a file, or the name of one of ours such as 06-latency; default: all of ours",
    )  # fmt: skip
    parser.add_argument(
        "-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"),
        help="set a parameter in every notebook that has it",
    )  # fmt: skip
    parser.add_argument(
        "-o", "--output", type=Path, default="workbench-report", metavar="FOLDER",
        help="default: ./%(default)s",
    )  # fmt: skip
    parser.add_argument("-j", "--jobs", type=int, default=1, help="notebooks to run at once")
    parser.add_argument("--timeout", type=int, metavar="SECONDS", help="for each cell")


def run(arguments: argparse.Namespace) -> int:
    # Every subcommand is imported for --help, and papermill and nbconvert take seconds.
    from workbench.display.reports import write_report

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    pages = write_report(
        [_find(name) for name in arguments.notebooks] or bundled_notebooks(),
        dict(arguments.parameter),
        arguments.output,
        integer("--jobs", arguments.jobs, 1),
        None if arguments.timeout is None else integer("--timeout", arguments.timeout, 1),
    )
    return int(any(page.failure for page in pages))


def _find(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    ours = {notebook.stem: notebook for notebook in bundled_notebooks()}
    stem = name.removesuffix(".ipynb")
    if stem not in ours:
        raise FileNotFoundError(f"{name} is neither a file nor one of ours: {', '.join(ours)}")
    return ours[stem]

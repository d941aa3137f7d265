"""List each use of the legacy API, neuronxcc.nki, with what replaces it.

Scripts and notebooks are read, never run or changed. Exits with 1 if there is anything to port, and
with 2 if a file or a cell cannot be read.
"""

import argparse
from pathlib import Path

from workbench.analysis.source import read_pieces
from workbench.core.process.progress import say
from workbench.core.text import counted
from workbench.emulator.frontends.legacy.porting import Porter


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="a script or notebook")


def run(arguments: argparse.Namespace) -> int:
    return max(_report(file) for file in arguments.files)


def _report(file: Path) -> int:
    try:
        pieces = read_pieces(file)
    except (ValueError, OSError) as error:
        say(error)
        return 2
    porter, count = Porter(), 0
    for piece in pieces:
        if piece.tree is None:
            say(f"not checked, as {piece.problem}")
            continue
        for use in porter.uses_in(piece.tree):
            print(f"{piece.place}:{use.line}: {use.what}. {use.advice}")
            count += 1
    uses = counted(count, "legacy use")
    if unread := sum(piece.tree is None for piece in pieces):
        print(f"{file}: {counted(unread, 'cell')} could not be read, and the rest have {uses}")
        return 2
    print(f"{file}: {uses if count else 'no legacy uses'}")
    return int(count > 0)

"""Tells the user's frames from the workbench's own, for findings, warnings and tracebacks."""

import contextlib
import inspect
import os
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FrameType

from workbench.core.findings import Stack, short_name

PACKAGE_FOLDER = f"{Path(__file__).parents[2]}{os.sep}"
EMULATOR_FOLDER = f"{PACKAGE_FOLDER}emulator{os.sep}"
_HOST_FOLDERS = (
    EMULATOR_FOLDER,
    f"{PACKAGE_FOLDER}runners{os.sep}",
    f"{PACKAGE_FOLDER}core{os.sep}",
)

USERS, OUR_KERNELS, OUR_HOST = range(3)


class _Authors(dict[str, int]):
    def __missing__(self, file: str) -> int:
        ours = OUR_HOST if file.startswith(_HOST_FOLDERS) else OUR_KERNELS
        return self.setdefault(file, ours if file.startswith(PACKAGE_FOLDER) else USERS)


AUTHOR_OF = _Authors()  # by file name


# By a code object's id and an offset in it: the place, and the code, which keeps that id in use.
KnownPlaces = dict[tuple[int, int], tuple[Stack, CodeType]]


def users_frames(frame: FrameType | None, known: KnownPlaces) -> Stack:
    """From `frame` outwards. Our device code counts only where no code of the user's called it.

    A core's frames end at its kernel, since each core is a greenlet. `known` keeps the lines,
    since Python searches a function from its start for each.
    """
    users: Stack = ()
    ours: Stack = ()
    while frame is not None:
        code = frame.f_code
        author = AUTHOR_OF[code.co_filename]
        if author != OUR_HOST:
            key = id(code), frame.f_lasti
            if (found := known.get(key)) is None:
                found = known[key] = ((code.co_filename, frame.f_lineno),), code
            if author == USERS:
                users += found[0]
            else:
                ours += found[0]
        frame = frame.f_back
    return users or ours


def warn_the_caller(message: str) -> None:
    """A warning that points at the user's call, however deep in the workbench it arises."""
    frames = inspect.stack(context=0)
    theirs = (n for n, frame in enumerate(frames, 1) if AUTHOR_OF[frame.filename] == USERS)
    warnings.warn(message, RuntimeWarning, stacklevel=next(theirs, 1))


_NOT_THE_USERS = (
    PACKAGE_FOLDER,
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    "<frozen",
    "<string>",
)


@contextlib.contextmanager
def brief_interrupts() -> Iterator[None]:
    """IPython shows a KeyboardInterrupt from this block as the user's line, without our frames."""
    try:
        yield
    except KeyboardInterrupt as stop:
        frames = traceback.extract_tb(stop.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
        places = [f" at {short_name(f.filename)}:{f.lineno}: {f.line}" for f in theirs[-1:]]
        lines = [f"KeyboardInterrupt: stopped{''.join(places)}", *getattr(stop, "__notes__", ())]
        # IPython prints these in place of a traceback. Unlike a lambda, a partial can be pickled.
        vars(stop)["_render_traceback_"] = partial(list, lines)
        raise

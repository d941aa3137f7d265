"""Opens any file of results."""

import os
from typing import Any

from workbench.core.process.files import users_path
from workbench.runners import saving
from workbench.studies.sweep.result import FORMAT, load_sweep


def load(path: str | os.PathLike[str]) -> Any:
    """Open a saved run as a `Run`, or a sweep's file as the result of that sweep.

    Nothing in the file is executed, and the kernel is not needed.
    """
    with users_path(path).open("rb") as file:
        is_sweep = FORMAT.encode() in file.readline(4096)
    return load_sweep(path) if is_sweep else saving.load(path)

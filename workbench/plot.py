"""Pictures. Each is a matplotlib figure that shows in a notebook by itself."""

import importlib
import pkgutil
from typing import Any

from workbench import display
from workbench.display.explorer import explore
from workbench.display.style import PALETTE, figure

__all__ = ["PALETTE", "explore", "figure"]


def __getattr__(name: str) -> Any:
    for found in pkgutil.iter_modules(display.__path__, "workbench.display."):
        if found.name.endswith("_plots") and not name.startswith("_"):
            module = importlib.import_module(found.name)
            if name in module.__all__:
                return getattr(module, name)
    raise AttributeError(f"workbench.plot has no picture {name!r}")

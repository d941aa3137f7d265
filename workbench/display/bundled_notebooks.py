"""Finds the notebooks that come with the workbench."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds them inside the package, and a checkout beside it.
FOLDERS = (_PACKAGE / "notebooks", _PACKAGE.parent / "notebooks")


def bundled_notebooks() -> list[Path]:
    """In the order of their numbers, the tour first."""
    for folder in FOLDERS:
        if notebooks := sorted(folder.glob("[0-9][0-9]-*.ipynb")):
            return notebooks
    raise FileNotFoundError(f"the notebooks are missing from {_PACKAGE}: reinstall nki-workbench")

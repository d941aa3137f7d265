"""Messages for a terminal or a notebook, and a progress bar that leaves nothing in a saved file."""

import sys
from typing import Any


def say(message: object) -> None:
    print(f"workbench: {message}", file=sys.stderr, flush=True)


class _CellOutput:
    """Text that replaces itself. tqdm's own widget would reopen as "model not found"."""

    _shown: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        self._shown = self._shown or display({}, raw=True, display_id=True)
        self._shown.update({"text/plain": text.strip()} if text.strip() else {}, raw=True)


def progress_bar(shown: bool = True, **options: Any) -> Any:
    from tqdm import tqdm  # late, to keep `import workbench` quick

    file = _CellOutput() if type(sys.stderr).__module__ == "ipykernel.iostream" else None
    return tqdm(file=file, leave=False, disable=None if shown else True, **options)

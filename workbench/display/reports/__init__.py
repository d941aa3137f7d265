"""Runs notebooks into a folder of HTML pages."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path

from workbench.display.reports.index import write_index
from workbench.display.reports.pages import Page, run_notebook
from workbench.display.reports.parameters import share_out

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_SHUT_DOWN = 2.0


def write_report(
    notebooks: Sequence[Path],
    parameters: Mapping[str, str],
    folder: Path,
    jobs: int,
    timeout: int | None,
) -> list[Page]:
    """Run every notebook, whatever becomes of the others. Nothing starts if a parameter is bad."""
    names = _page_names(notebooks)
    shares = share_out(parameters, notebooks)
    pages = [
        Page(notebook.resolve(), folder.resolve(), name, share)
        for notebook, name, share in zip(notebooks, names, shares, strict=True)
    ]
    sources = {page.source for page in pages}
    if clashes := [page.executed for page in pages if page.executed in sources]:
        raise ValueError(f"the report would replace {clashes[0]}: choose another --output folder")
    pages[0].executed.parent.mkdir(parents=True, exist_ok=True)
    index = write_index(pages, parameters, folder)
    for page in _run_all(pages, jobs, timeout):
        outcome = f"FAILED: {page.failure}" if page.failure else "ok"
        print(f"{page.name} ({page.seconds:.0f} s): {outcome}", flush=True)
        write_index(pages, parameters, folder)
    print(f"report: {index}")
    return pages


def _page_names(notebooks: Sequence[Path]) -> list[str]:
    """A different name for each, even where the file system ignores letter case."""
    taken, names = {"index"}, []
    for notebook in notebooks:
        numbered = (f"{notebook.stem}-{number}" for number in itertools.count(2))
        choices = itertools.chain([notebook.stem], numbered)
        names.append(next(name for name in choices if name.casefold() not in taken))
        taken.add(names[-1].casefold())
    return names


def _run_all(pages: Sequence[Page], jobs: int, timeout: int | None) -> Iterator[Page]:
    # Nothing is queued ahead of a free process, so that Ctrl-C starts no further notebook.
    waiting = iter(pages)
    links = {page.source: page.html.name for page in pages}
    running: dict[Future[tuple[str, float]], Page] = {}
    with _workers(min(jobs, len(pages))) as pool:
        while True:
            for page in itertools.islice(waiting, jobs - len(running)):
                running[pool.submit(run_notebook, page, timeout, links)] = page
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                page = running.pop(future)
                page.failure, page.seconds = future.result()
                yield page


@contextlib.contextmanager
def _workers(count: int) -> Iterator[ProcessPoolExecutor]:
    """Processes, as papermill changes the working folder. SIGINT or SIGTERM stops them too."""
    others = set(multiprocessing.active_children())
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ProcessPoolExecutor(count, initializer=_start_worker) as pool:
        try:
            yield pool
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()  # while a notebook runs, this shuts its Jupyter kernel down
            raise
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)


def _start_worker() -> None:
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)


def _end_with_parent(parent: int) -> None:
    """A worker would wait for its next notebook for ever, if the report were killed."""
    while os.getppid() == parent:
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    os.kill(os.getpid(), signal.SIGTERM)  # while a notebook runs, this shuts its kernel down
    time.sleep(_SECONDS_TO_SHUT_DOWN)
    os._exit(1)

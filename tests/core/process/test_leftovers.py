"""A killed command leaves no file and no process behind."""

import contextlib
import subprocess
import sys
import time

import nbformat
import psutil
import pytest


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.05)
    return holds()


@pytest.mark.parametrize(
    "call",
    [
        "os.fsync = die; wb.save(wb.random.bits(0, seed=0), 'run')",
        "pathlib.Path.rename = die; main(['export', 'rng', '.'])",
    ],
    ids=["save", "export"],
)
def test_a_killed_write_leaves_no_scratch_file(call, tmp_path):
    imports = "import os, pathlib, workbench as wb; from workbench.cli import main"
    program = f"{imports}; die = lambda *_: os.kill(os.getpid(), 9); {call}"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -9
    assert eventually(lambda: not list(tmp_path.iterdir()))


@pytest.mark.parametrize("command", [["report", "waits.ipynb"], ["exec", "waits.py"]])
def test_a_killed_command_leaves_no_process(command, tmp_path):
    waits = "import time; open('began', 'w').close(); time.sleep(90)"
    (tmp_path / "waits.py").write_text(waits)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(waits)])
    nbformat.write(notebook, tmp_path / "waits.ipynb")
    with subprocess.Popen([sys.executable, "-m", "workbench", *command], cwd=tmp_path) as process:
        assert eventually((tmp_path / "began").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()

    def is_running(child):
        with contextlib.suppress(psutil.NoSuchProcess):
            return child.status() != psutil.STATUS_ZOMBIE

    assert children and eventually(lambda: not any(map(is_running, children)))

import json
import os
import re
import signal
import sys
import time
import urllib.request
from pathlib import Path

import pexpect
import pytest

from tests.standins.machine import survivors_among
from workbench.cli import main
from workbench.display.bundled_notebooks import bundled_notebooks


@pytest.fixture
def started(tmp_path, monkeypatch):
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", lambda program, command: commands.append(command))
    return commands


def test_it_copies_the_notebooks_and_opens_the_tour(started, tmp_path):
    main(["lab", "--no-browser", "--jupyter", "--port=9999"])
    folder = tmp_path / "workbench-notebooks"
    assert sorted(path.name for path in folder.iterdir()) == [n.name for n in bundled_notebooks()]
    tour = str(folder / "00-tour.ipynb")
    assert started == [[sys.executable, "-m", "jupyterlab", tour, "--no-browser", "--port=9999"]]
    assert os.getcwd() == str(folder)


def test_edits_are_kept_and_missing_notebooks_restored(started, tmp_path, capsys):
    assert main(["lab", "my/work", "--copy-only"]) == 0
    edited, *_, removed = sorted((tmp_path / "my/work").iterdir())
    edited.write_text("mine")
    removed.unlink()
    assert main(["lab", "my/work", "--copy-only"]) == 0
    assert edited.read_text() == "mine"
    assert removed.read_bytes() == bundled_notebooks()[-1].read_bytes()
    assert f"kept your {edited.name}" in capsys.readouterr().out
    assert not started


def test_the_manuals_command_outlives_the_shell_that_started_it(tmp_path):
    root = Path(__file__).parents[2]
    line = re.search(r"(?m)^cd && (.*?) +# there$", (root / "docs/remote.md").read_text())[0]
    line = line.replace("/opt/workbench/bin/workbench", f"{sys.executable} -m workbench")
    (tmp_path / ".jupyter").mkdir()
    settings = {
        "ServerApp": {"allow_root": True, "port": 0},
        "LabApp": {"extension_manager": "readonly"},
    }
    (tmp_path / ".jupyter/jupyter_server_config.json").write_text(json.dumps(settings))
    variables = {"HOME": str(tmp_path), "PATH": os.defpath, "PYTHONPATH": str(root)}
    shell = pexpect.spawn("/bin/sh", ["-i"], env=variables)
    shell.sendline(line)
    deadline = time.monotonic() + 60
    while not (pages := list(tmp_path.rglob("jpserver-*.html"))) and time.monotonic() < deadline:
        time.sleep(0.1)
    server = json.loads(next(pages[0].parent.glob("jpserver-*.json")).read_text())
    try:
        shell.close()  # which hangs up, as the end of a session does
        assert not shell.isalive() and server["hostname"] in ("localhost", "127.0.0.1")
        address = f"http://127.0.0.1:{server['port']}/api/contents?token={server['token']}"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as reply:
            assert b"00-tour.ipynb" in reply.read()
    finally:
        os.kill(server["pid"], signal.SIGTERM)
    assert not survivors_among([server["pid"]])


def test_a_folder_that_is_a_file_is_an_error(started, tmp_path, capsys):
    (tmp_path / "taken").touch()
    assert main(["lab", "taken"]) == 2
    assert "taken" in capsys.readouterr().err

"""Starts `workbench lab` on 127.0.0.1, and drives it in Chromium."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote, urlsplit

from workbench.display.widgets import saved_pictures

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

_NO_NETWORK_FOR_LAB = [
    "--ip=127.0.0.1",
    "--port=0",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
]
_NO_NETWORK_FOR_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # every cell is in the page
}


@contextlib.contextmanager
def lab_server(home):
    """Serves `home`/notebooks, with settings of its own. Yields its address and token."""
    for name, values in _SETTINGS.items():
        file = home / "config/lab/user-settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    # As installing the package does, which a checkout may not have been since this file changed.
    extensions = home / "config/jupyter_server_config.d"
    extensions.mkdir()
    shutil.copy(Path(saved_pictures.__file__).with_name("nki-workbench.json"), extensions)
    folders = {f"JUPYTER_{n.upper()}_DIR": str(home / n) for n in ("config", "data", "runtime")}
    token = secrets.token_hex()
    environment = {**os.environ, **folders, "IPYTHONDIR": str(home / "ipython")}
    command = [sys.executable, "-m", "workbench", "lab", str(home / "notebooks"), "--no-browser"]
    command += [
        "--jupyter",
        *_NO_NETWORK_FOR_LAB,
        "--allow-root",
        "--LabApp.expose_app_in_browser=True",
    ]
    with (home / "lab.log").open("w") as log:
        server = subprocess.Popen(
            command, env={**environment, "JUPYTER_TOKEN": token}, stdout=log, stderr=log
        )
    try:
        yield _address(server, home), token
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _address(server, home):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        for file in home.glob("runtime/jpserver-*.json"):
            with contextlib.suppress(ValueError):  # it is still being written
                return f"http://127.0.0.1:{json.loads(file.read_text())['port']}"
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'lab.log').read_text()}")


@contextlib.contextmanager
def loopback_page(width, height=900):
    """A page that may reach only 127.0.0.1. Asking for anything else fails the test."""
    from playwright.sync_api import sync_playwright

    refused = []

    def refuse(route):
        refused.append(route.request.url)
        route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=_NO_NETWORK_FOR_CHROMIUM
        )
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(120_000)
        page.route(lambda url: urlsplit(url).hostname not in ("127.0.0.1", None), refuse)
        yield page
        browser.close()
    assert not refused


def open_notebook(page, server, name):
    address, token = server
    page.goto(f"{address}/lab/tree/{quote(name)}?reset&token={token}")
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )


def run_cells(page, sources):
    """Put these in place of the open notebook's cells, and run them."""
    script = """sources => {
        const notebook = jupyterapp.shell.currentWidget.model.sharedModel;
        const old = notebook.cells.length;
        const cell = source => ({cell_type: "code", source, metadata: {trusted: true}});
        notebook.insertCells(old, sources.map(cell));
        notebook.deleteCellRange(0, old);
    }"""
    page.evaluate(script, sources)
    command(page, "notebook:run-all-cells")
    assert not page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts()


def wait_for_the_kernel(page):
    """Until it has answered every event so far, those that the browser holds back included."""
    script = """async () => {
        const pause = () => new Promise(resume => setTimeout(resume, 300));
        const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
        await pause();
        await kernel.requestExecute({code: "", silent: true}).done;
        await pause();
    }"""
    page.evaluate(script)


def command(page, name, **arguments):
    """Run one of JupyterLab's commands, as its menus do, and wait for it to end."""
    script = "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }"
    page.evaluate(script, [name, arguments])

import contextlib
import signal
import subprocess
import sys
import time

import nbformat
import psutil
import pytest
from bs4 import BeautifulSoup
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from workbench.cli import main
from workbench.display.reports import as_html, share_out

ODD_NAME = "<img src=x onerror=alert(1)> {x} #1"
PARAMETERS = 'size = 1\nversion = "0.7"\nshape = (1, 2)\nfast = True'


def notebook(path, *sources, parameters=PARAMETERS):
    stale = [new_output("stream", text="from an earlier run")]
    cells = [new_code_cell(parameters, metadata={"tags": ["parameters"]})]
    for source in sources:
        tags = ["raises-exception"] if "# expected" in source else []
        cells.append(new_code_cell(source, metadata={"tags": tags}, outputs=stale))
    path.parent.mkdir(exist_ok=True)
    nbformat.write(new_notebook(cells=cells), path)
    return str(path)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def test_failures_keep_their_partial_output_and_spoil_no_other_page(tmp_path, capsys):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/beside.txt").write_text("read from beside it")
    notebooks = [
        notebook(tmp_path / "a/index.ipynb", "print(6 * 7 * size)", "1 / 0", "print(111 * 5)"),
        notebook(tmp_path / "b/index.ipynb", "print(111 * 3)", "import os; os._exit(1)"),
        notebook(
            tmp_path / f"a/{ODD_NAME}.ipynb",
            "int('x')  # expected",
            "print(open('beside.txt').read(), repr(version))",
        ),
    ]
    options = ["-p", "size", "1001", "-p", "version", "0.6", "--jobs", "2"]
    assert main(["report", *notebooks, *options]) == 1

    pages = {path.stem: path.read_text() for path in tmp_path.glob("workbench-report/*.html")}
    assert set(pages) == {"index", "index-2", "index-3", ODD_NAME}
    assert "42042\n" in pages["index-2"]
    assert "555\n" not in pages["index-2"]
    assert "333\n" in pages["index-3"]
    assert "read from beside it &#39;0.6&#39;" in pages[ODD_NAME].replace("'", "&#39;")
    for words in ("1 of 3", "ZeroDivisionError", "DeadKernelError", "%7Bx%7D%20%231.html"):
        assert words in pages["index"]
    for page in pages.values():
        assert "from an earlier run" not in page
        assert "<img src=x" not in page
    assert capsys.readouterr().out.count("FAILED") == 2


def test_a_notebook_from_windows_with_others_widgets_joins_an_earlier_report(tmp_path, capsys):
    widgets = (
        "import ipywidgets\nipywidgets.interact(lambda n: print(n * 1111), n=7);",
        "box = ipywidgets.Output()\nwith box: print(8 * 1111)\nipywidgets.VBox([box])",
    )
    path = notebook(tmp_path / "one.ipynb", *widgets)
    theirs = nbformat.read(path, as_version=4)
    theirs.metadata.kernelspec = {"name": "their_venv", "display_name": "Theirs"}
    (tmp_path / path).write_text(nbformat.writes(theirs), "utf-8-sig", newline="\r\n")
    (report := tmp_path / "deep/out").joinpath("executed").mkdir(parents=True)
    for name in ("old.html", "executed/old.ipynb", "mine.html"):
        (report / name).touch()

    assert main(["report", path, "-o", "deep/out"]) == 0
    assert "'their_venv', so using python3" in capsys.readouterr().out
    page, index = ((report / f"{name}.html").read_text() for name in ("one", "index"))
    assert "7777\n" in page and "8888\n" in page
    assert "1 of 1" in index and "mine.html" not in index
    assert index.index("one.html") < index.index("an earlier report") < index.index("old.html")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one.ipynb", "-p", "sise", "2"], "did you mean 'size'"),
        (["one.ipynb", "-p", "size", "big"], "such as 1"),
        (["-p", "traget", "trn2"], "did you mean 'target'"),
        (["one.ipynb", "two.ipynb"], "neither a file nor one of ours: 00-tour"),
        (["one.ipynb", "notes.txt"], "not a notebook"),
        (["one.ipynb", "--jobs", "0"], "at least 1"),
        (["executed/one.ipynb", "-o", "."], "would replace"),
    ],
)
def test_mistakes_stop_it_before_anything_runs(tmp_path, capsys, arguments, message):
    notebook(tmp_path / "one.ipynb")
    notebook(tmp_path / "executed/one.ipynb")
    (tmp_path / "notes.txt").write_text("[]")
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))


def test_each_notebook_gets_only_its_own_parameters_with_their_types(tmp_path):
    notebook(tmp_path / "a.ipynb")
    notebook(tmp_path / "b.ipynb", parameters="size: int = 1")
    given = {"size": "2", "version": "0.6", "shape": "(3, 4)", "fast": "false"}
    assert share_out(given, [tmp_path / "a.ipynb", tmp_path / "b.ipynb"]) == [
        {"size": 2, "version": "0.6", "shape": [3, 4], "fast": False},
        {"size": 2},
    ]


def test_a_value_may_be_a_formula_as_a_default_may(tmp_path):
    notebook(path := tmp_path / "a.ipynb", parameters="points = 2**20\nsizes = [1]\nday = None")
    given = {"points": "2**16 + 1", "sizes": "[2 * 3, -1]", "day": "2024-11-15"}
    assert share_out(given, [path]) == [{"points": 65537, "sizes": [6, -1], "day": "2024-11-15"}]
    for text in ("2**", "many", "1 / 0", "len('x')", "'x'.upper"):
        with pytest.raises(ValueError, match="points takes a value such as 1048576"):
            share_out({"points": text}, [path])


def test_a_parameter_whose_default_holds_an_equals_sign_can_be_set(tmp_path):
    notebook(tmp_path / "a.ipynb", parameters='flags = "--lnc=2"')
    assert share_out({"flags": "--lnc=1"}, [tmp_path / "a.ipynb"]) == [{"flags": "--lnc=1"}]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_running_cell_and_starts_no_other_notebook(tmp_path, number):
    waits = "import os, time; open('pid.new', 'w').write(str(os.getpid()))"
    notebook(tmp_path / "a.ipynb", waits, "os.rename('pid.new', 'pid'); time.sleep(600)")
    notebook(tmp_path / "b.ipynb", "open('second', 'w')")
    report = subprocess.Popen(
        [sys.executable, "-m", "workbench", "report", "a.ipynb", "b.ipynb"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while report.poll() is None and not (tmp_path / "pid").exists():
            time.sleep(0.05)
        kernel = psutil.Process(int((tmp_path / "pid").read_text()))
        report.send_signal(number)
        assert report.wait(60) == 130
    finally:
        report.kill()
    deadline = time.monotonic() + 60  # the Jupyter kernel can outlast its parent by a moment
    with contextlib.suppress(psutil.NoSuchProcess):
        while kernel.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert not (tmp_path / "second").exists()


def test_a_page_needs_nothing_but_the_report(tmp_path):
    links = "[here](two%20b.ipynb#Top) [gone](three.ipynb) [web](https://example.org/) $x^2$"
    picture = new_output("display_data", {"image/png": "AAAA", "text/plain": "<picture: a ramp>"})
    cells = [new_markdown_cell(links), new_code_cell("", outputs=[picture])]
    pages = {tmp_path / "two b.ipynb": "two b-2.html"}
    page = BeautifulSoup(as_html(new_notebook(cells=cells), "one", tmp_path, pages), "html.parser")
    addresses = {link.text: link["href"] for link in page.select("a[href]")}
    assert addresses == {
        "All notebooks": "index.html",
        "here": "two%20b-2.html#Top",
        "web": "https://example.org/",
    }
    assert "gone" in page.text
    assert [image["alt"] for image in page.select("img")] == ["a ramp"]
    assert not page.select("script, link[href]")


def test_a_picture_is_embedded_whatever_its_name_and_a_missing_one_is_named(tmp_path, capsys):
    (tmp_path / "my plot é.png").write_bytes(b"ABC")
    text = '![](my%20plot%20%C3%A9.png) ![](<my plot é.png>) <img src="my plot é.png"> ![](no.png)'
    cell = new_markdown_cell(f"{text} ![](attachment:a.png)")
    cell.attachments = {"a.png": {"image/png": "QUJD"}}
    page = BeautifulSoup(as_html(new_notebook(cells=[cell]), "one", tmp_path, {}), "html.parser")
    assert [image["src"] for image in page.select("img")] == ["data:image/png;base64,QUJD"] * 4
    assert "[no picture at no.png]" in page.text
    assert "no.png" in capsys.readouterr().out

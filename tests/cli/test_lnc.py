import json

import pytest

from workbench.cli import main

SCRIPT = """\
import nki
# café: kernel[1](x) in a comment
@nki.jit
def scale(x):
    return x
handlers = [print, print]
handlers[1]("scale[1](x)")
open("ran", "w")
scale[2](x)
scale[{}](x)
"""


@pytest.fixture
def lnc(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **files):
        for name, content in files.items():
            data = content if isinstance(content, bytes) else content.encode()
            (tmp_path / name.replace("_", ".")).write_bytes(data)
        status = main(["lnc", "--target", "trn2", *arguments])
        assert not (tmp_path / "ran").exists()
        return status, "".join(capsys.readouterr())

    return run


def notebook(*cells):
    code = [
        {"cell_type": "code", "metadata": {}, "source": cell.splitlines(keepends=True)}
        for cell in cells
    ]
    cells = [{"cell_type": "markdown", "metadata": {}, "source": "k[1](x)"}, *code]
    return json.dumps({"nbformat": 4, "metadata": {}, "cells": cells})


def test_the_exit_status_follows_the_verdict(lnc, monkeypatch):
    status, text = lnc()
    assert status == 1
    assert "export NEURON_LOGICAL_NC_CONFIG=2" in text
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    assert lnc()[0] == 0
    assert lnc("--nki-version", "0.6")[0] == 1
    assert lnc("--grid", "2", "--grid", "none")[0] == 0
    assert "rope has LNC 1" in lnc("--grid", "2", "--grid", "rope=1")[1]


def test_a_bad_variable_is_reported_and_not_raised(lnc, monkeypatch):
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "two")
    status, text = lnc()
    assert (status, "'two'" in text) == (1, True)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_script_is_scanned_however_it_was_saved(lnc, encoding, newline):
    def saved(grid):
        return SCRIPT.format(grid).replace("\n", newline).encode(encoding)

    assert lnc("a.py", a_py=saved(2))[0] == 0
    status, text = lnc("a.py", a_py=saved(1))
    assert (status, text.count("error"), "a.py:10: error NCC_EVRF066" in text) == (1, 1, True)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("from lib import rope\nrope[1](x)", 1),
        ("import lib\nlib.rope[(1,)](x)", 1),
        ("from lib import rope\nLNC = 1\nrope[LNC](x)", 1),
        ("from nki import jit as j\nk = j(f)\nk(x)", 1),
        ("import nki\n@nki.jit()\ndef k(x): ...\nnki.simulate(k[1])(x)", 1),
        ("import nki\n@nki.jit\ndef h(x): ...\n@nki.jit\ndef k(x): h(x)\nk[2](x)", 0),
        ("layers[0](x)\nself.blocks[i](x)", 0),
        ("os.environ['NEURON_LOGICAL_NC_CONFIG'] = '1'\nk[1](x)", 0),
        ("os.environ.setdefault('NEURON_LOGICAL_NC_CONFIG', str(1))\nk[1](x)", 0),
        ("os.environ.update(NEURON_CC_FLAGS='--lnc 1')\nk[2](x)", 1),
        ("N = 1\nos.environ['NEURON_CC_FLAGS'] += f' --lnc={N}'\nk[2](x)", 1),
        ("os.environ['NEURON_CC_FLAGS'] = os.getenv('NEURON_CC_FLAGS', '') + '-lnc 1'\nk[2](x)", 1),
    ],
)
def test_launches_and_settings_in_their_usual_forms(lnc, code, status):
    assert lnc("a.py", a_py=code)[0] == status


def test_what_takes_a_run_to_know_is_said(lnc):
    status, text = lnc("a.py", a_py="def main(n):\n    my_kernel[n](x)")
    assert (status, "a.py:2: the degree of my_kernel is not known" in text) == (0, True)


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("\n!pip list\n%load_ext workbench\nk[1](x)", 4),
        ("%%time\ny = 1\nk[1](x)", 3),
        ("x?\n%timeit -n 3 -r1 k[1](x)", 2),
        ("for i in range(2):\n    y = %time k[1](x)", 2),
        ("await ready()\nk[1](x)", 2),
    ],
)
def test_a_notebook_is_read_through_its_magics(lnc, cell, line):
    status, text = lnc("a.ipynb", a_ipynb=notebook("%%bash\nk[1](x)", "broken(", cell))
    assert (status, text.count("error"), f"a.ipynb cell 4:{line}: error" in text) == (2, 1, True)
    assert "cell 3:1 is not valid Python" in text


@pytest.mark.parametrize("before", ["", "%%time\n", "!ls\n%env A=1\n", "!echo it's (\n"])
def test_an_allow_comment_accepts_a_launch_in_a_notebook(lnc, before):
    allowed = f"{before}k[1](x)  # workbench: allow[NCC_EVRF066]"
    assert lnc("a.ipynb", a_ipynb=notebook(allowed))[0] == 0
    assert lnc("a.ipynb", a_ipynb=notebook(allowed, f"{before}k[1](x)"))[0] == 1


def test_a_notebook_can_set_the_variable(lnc):
    cells = notebook("%env NEURON_LOGICAL_NC_CONFIG=1", "k[1](x)")
    assert lnc("a.ipynb", a_ipynb=cells.encode("utf-8-sig"))[0] == 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a_py", "def f(:", "a.py:1 is not valid Python"),
        ("a_py", "x = 1".encode("utf-16"), "is not UTF-8"),
        ("a_py", "x = 'é'".encode("cp1252"), "is not UTF-8"),
        ("a_ipynb", "{", "JSON is broken"),
        ("a_ipynb", "[1]", "no list of cells"),
    ],
)
def test_an_unreadable_file_fails_but_the_rest_are_checked(lnc, name, content, cause):
    status, text = lnc(".", b_py="k[1](x)", **{name: content})
    assert (status, cause in text, "b.py:1: error" in text) == (2, True, True)


def test_a_missing_file_is_named(lnc):
    status, text = lnc("absent.py")
    assert (status, "absent.py" in text) == (2, True)

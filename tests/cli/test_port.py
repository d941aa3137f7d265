import json

import pytest

from workbench.cli import main

HEADER = """\
import numpy as np
from neuronxcc import nki
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
@nki.jit
def kernel(x):
    tile = nl.load(x)
"""
HEADER_LINES = HEADER.count("\n")


def port(capsys, *files):
    status = main(["port", *map(str, files)])
    return status, capsys.readouterr()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("i = nl.arange(4)[:, None]", "nl.arange. Use slices"),
        ("i, j = nl.mgrid[0:4, 0:4]", "nl.mgrid. Use slices"),
        ("nl.exp(tile, mask=m)", "mask=. Clamp"),
        ("nl.ndarray((2, nl.par_dim(4), 4), x.dtype)", "nl.par_dim. Use a list of tiles"),
        ("y = nisa.reciprocal(tile)", "the result of nisa.reciprocal. Allocate"),
        ("y = nisa.iota(i, nl.int32)", "becomes pattern, offset"),
        ("y = tile[:, 0] * 2", "an operator on a tile"),
        ("tile *= 2", "an in-place operator"),
        ("total += nl.matmul(tile, tile, transpose_x=True)", "+= of a matmul"),
        ("nl.matmul(tile, tile)", "without transpose_x"),
        ("tile[:, 0] = 0", "assignment to a subscript"),
        ("tile.broadcast_to((4, 4))", ".broadcast_to(). Use nl.broadcast_to"),
        ("nisa.dma_copy(dst=x, src=tile, dst_rmw_op=op)", "dst_rmw_op=. Use nisa.dma_compute"),
        ("nl.loop_reduce(tile, np.max, [i])", "np.max. Use nl.maximum"),
        ("nl.affine_range(4, directives=d)", "directives= of nl.affine_range"),
        ("b = nki.compiler.psum.mod_alloc(base_bank=0)", "mod_alloc. Use nl.ndarray(..., address"),
        ("hint = nki.compiler.skip_middle_end_transformations", "no longer takes this hint"),
        ("y: nki.tensor", "nki.tensor. Use nl.NkiTensor"),
        ("nl.ndarray(x.shape, x.dtype, buffer=nl.hbm)", "use nl.shared_hbm"),
        ("nki.simulate_kernel(kernel[4, 2], x)", "a launch grid"),
        ("imported[4, 2](x)", "a launch grid"),
        ("nki.jit(helper, platform_target='trn2')", "platform_target=. Set NEURON"),
    ],
)
def test_each_use_is_listed_at_its_line_with_what_replaces_it(line, words, tmp_path, capsys):
    (script := tmp_path / "old.py").write_text(f"{HEADER}    {line}\n")
    status, printed = port(capsys, script)
    listed = [row for row in printed.out.splitlines() if f"old.py:{HEADER_LINES + 1}: " in row]
    assert status == 1 and any(words in row for row in listed), listed


def test_what_needs_no_change_is_not_listed(tmp_path, capsys):
    body = "    n = tile.shape[0] * 2 + nl.program_id(0)\n    if tile is None: nl.store(x, tile)\n"
    (script := tmp_path / "old.py").write_text(HEADER + body)
    rows = port(capsys, script)[1].out.splitlines()
    assert [row.split(": ")[1].split(". ")[1] for row in rows[:-1]] == [
        "Import nki",
        "Import nki.isa",
        "Import nki.language",
    ]
    assert rows[-1].endswith("3 legacy uses")


def test_a_current_kernel_has_nothing_to_port(tmp_path, capsys):
    (script := tmp_path / "new.py").write_text("import nki.language as nl\ntable[1, 2](nl.load(x))")
    status, printed = port(capsys, script)
    assert (status, printed.out) == (0, f"{script}: no legacy uses\n")


def test_a_notebooks_cells_share_their_imports(tmp_path, capsys):
    sources = ["%matplotlib inline\nimport neuronxcc.nki.language as nl", "def (", "\nnl.arange(4)"]
    cells = [{"cell_type": "code", "metadata": {}, "source": source} for source in sources]
    (notebook := tmp_path / "old.ipynb").write_text(
        json.dumps({"nbformat": 4, "metadata": {}, "cells": cells})
    )
    status, printed = port(capsys, notebook)
    assert status == 2 and "1 cell could not be read" in printed.out
    assert "old.ipynb cell 3:2: nl.arange" in printed.out and "cell 2" in printed.err


def test_a_port_in_a_later_cell_is_judged_by_its_own_imports(tmp_path, capsys):
    imports = "import nki, nki.isa as nisa, nki.language as nl\n"
    ported = f"{imports}@nki.jit\ndef kernel(x):\n    nisa.reciprocal(x, x)\nkernel[2](x)"
    cells = [{"cell_type": "code", "metadata": {}, "source": source} for source in (HEADER, ported)]
    (notebook := tmp_path / "both.ipynb").write_text(
        json.dumps({"nbformat": 4, "metadata": {}, "cells": cells})
    )
    printed = port(capsys, notebook)[1].out
    assert "cell 1:" in printed and "cell 2:" not in printed


def test_a_script_that_falls_back_on_today_s_api_still_has_legacy_uses(tmp_path, capsys):
    old, new = "import neuronxcc.nki.language as nl", "import nki.language as nl"
    (script := tmp_path / "either.py").write_text(f"try: {old}\nexcept: {new}\nnl.arange(4)")
    assert "nl.arange" in port(capsys, script)[1].out


def test_an_unreadable_file_does_not_stop_the_others(tmp_path, capsys):
    (script := tmp_path / "old.py").write_bytes(
        b"\xef\xbb\xbf" + HEADER.replace("\n", "\r\n").encode()
    )
    status, printed = port(capsys, tmp_path / "missing.py", script)
    assert status == 2 and "missing.py" in printed.err and "3 legacy uses" in printed.out


def test_a_notebook_without_a_version_is_refused_and_not_called_clean(tmp_path, capsys):
    cell = {"cell_type": "code", "source": "import neuronxcc.nki.language as nl"}
    (file := tmp_path / "bare.ipynb").write_text(json.dumps({"cells": [cell]}))
    assert main(["port", str(file)]) == 2
    assert "its nbformat is missing" in capsys.readouterr().err

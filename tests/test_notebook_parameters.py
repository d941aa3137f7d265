"""The parameters of the shipped notebooks. `.ci/run` runs each notebook at awkward values."""

import ast
import re
from pathlib import Path

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager

from workbench.display.bundled_notebooks import bundled_notebooks

ROOT = Path(__file__).parents[1]
AWKWARD = set(re.findall(r"-p (\w+) ", (ROOT / ".ci/run").read_text()))

pytestmark = pytest.mark.parametrize("file", bundled_notebooks(), ids=lambda file: file.stem)


def first_cells(file):
    cells = nbformat.read(file, as_version=4).cells
    return [cell.source for cell in cells if cell.cell_type == "code"][:2]


def numbers_in(file):
    defaults = {}
    exec(first_cells(file)[0], {}, defaults)
    return {name: value for name, value in defaults.items() if isinstance(value, int | float)}


def test_each_parameter_has_a_comment_and_each_number_an_awkward_value(file):
    assert all("  # " in line for line in first_cells(file)[0].splitlines())
    assert numbers_in(file).keys() <= AWKWARD


def test_the_second_cell_refuses_a_bad_number_by_its_name(file):
    cell = ast.parse(TransformerManager().transform_cell(first_cells(file)[1]))
    asserts = [ast.unparse(line) for line in cell.body if isinstance(line, ast.Assert)]
    defaults = numbers_in(file)
    for name in defaults:
        own = "\n".join(line for line in asserts if re.search(rf"\b{name}\b", line))
        exec(own, {**defaults})
        for bad in (-1, 2**70, "2**16", None):  # papermill's command line passes a formula as text
            with pytest.raises(AssertionError, match=f"^{name} must"):
                exec(own, {**defaults, name: bad})


def test_the_readme_and_the_tour_list_it_and_a_second_run_is_quiet(file):
    assert f"(notebooks/{file.name})" in (ROOT / "README.md").read_text()
    assert file.name.startswith("00") or f"({file.name})" in bundled_notebooks()[0].read_text()
    assert "%load_ext" not in file.read_text()  # which would say "already loaded"

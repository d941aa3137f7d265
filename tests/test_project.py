"""The project's conventions."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import nbformat
import pytest
import yaml

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def by_name(path):
    return path.name


@pytest.mark.parametrize("file", ["environment.yml", "binder/environment.yml"])
def test_conda_environments_list_the_projects_dependencies(file):
    listed = yaml.safe_load((ROOT / file).read_text())["dependencies"]
    packages = {item.replace("-base", "") for item in listed if isinstance(item, str)}
    others = {item for item in packages if re.match(r"pip$|python\W", item)}
    assert packages - others == set(PROJECT["dependencies"])


def test_binder_has_an_exact_python_and_installs_the_project():
    assert (
        "python=3.12"
        in yaml.safe_load((ROOT / "binder/environment.yml").read_text())["dependencies"]
    )
    assert "pip install" in (ROOT / "binder/postBuild").read_text()


def test_the_aws_extra_excludes_the_placeholders_on_pypi():
    from packaging.requirements import Requirement

    placeholders = {"nki": "0.0.1", "neuronx-cc": "1.0.post1"}
    extra = [Requirement(text) for text in PROJECT["optional-dependencies"]["neuron"]]
    assert {r.name: placeholders[r.name] in r.specifier for r in extra} == dict.fromkeys(
        placeholders, False
    )


def test_importing_the_package_loads_nothing_heavy():
    heavy = {"matplotlib", "scipy", "pandas", "torch", "IPython", "ipywidgets"}
    script = "import sys, workbench; workbench.random.normal(4, seed=0); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not heavy & set(loaded.stdout.split())


@pytest.mark.parametrize("file", sorted((ROOT / "workbench/kernels").rglob("*.py")), ids=by_name)
def test_kernels_import_only_nki_and_their_siblings(file):
    imported = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level != 1:
            imported.add("." * node.level + (node.module or "").partition(".")[0])
    assert imported <= {"nki", "__future__", "typing", "dataclasses"}


@pytest.mark.parametrize("file", NOTEBOOKS, ids=by_name)
def test_a_notebook_was_run_whole_and_takes_parameters(file):
    notebook = nbformat.read(file, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    (parameters,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    assert {"runner", "target"} <= set(re.findall(r"^(\w+) =", parameters.source, re.MULTILINE))
    assert "widgets" not in notebook.metadata
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        text = output.get("text") or "".join(v for k, v in output.data.items() if "text" in k)
        assert not re.search(r"ipykernel_\d|site-packages|/(tmp|home|root|Users)/", text)

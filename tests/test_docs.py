"""The manual: its examples run, it leads where it says, and it stays short."""

import re
import runpy
from pathlib import Path

import pytest

from tools import api_docs

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
MANUAL = [*sorted((ROOT / "docs").glob("*.md")), ROOT / "CONTRIBUTING.md"]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]
FOLDERS = ("workbench", "tests", "tools", "benchmarks", "notebooks", "docs", "binder", ".ci")
FILES = [*ROOT.iterdir(), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
# Paths in other projects, and in what a command writes.
NOT_OURS = (
    *("nki/api/", "compiler/", "deploy/", "neuron-runtime/", "tools/neuron-explorer/"),
    *("profile_results.csv", "benchmark.csv", "writeup.md", "profiling/"),
    *("device/", "host/", "executed/", "script.py", "problem.py", "candidate.py"),
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page).lower())
    slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
    return slugs + re.findall(r'<a id="(.*?)">', page.read_text())


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(EXAMPLE.findall(page.read_text())))
    assert "wb" in runpy.run_path(str(script)), "a page's examples import what they use"


@each_page
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"\s]*)#?([^)"\s]*)', text)
    assert [
        (file, anchor)
        for file, anchor in links
        if not leads_somewhere(page.parent / (file or page.name), anchor)
    ] == []


@each_page
def test_the_files_that_a_page_names_exist(page):
    """A path may leave out its first folders, as `core/trace.py` does."""
    spans = " ".join(re.findall(r"`([^`]*)`", prose(page)))
    named = re.findall(r"(?<!\S)\w[\w/.-]*(?:\.(?:py|md|toml|ya?ml|csv|ipynb|sh)|/)(?!\S)", spans)
    assert [
        name
        for name in named
        if not name.startswith(NOT_OURS)
        and not any(file.as_posix().endswith(f"/{name.rstrip('/')}") for file in FILES)
    ] == []


def test_the_pages_that_code_and_notebooks_name_exist():
    sources = [file for file in FILES if file.suffix in {".py", ".ipynb"}]
    mention = re.compile(r"(?<![\w/])(?:\.\./)?(docs/[\w-]+\.md)#?([\w-]*)")
    named = {found for file in sources for found in mention.findall(file.read_text())}
    assert (
        named and [found for found in named if not leads_somewhere(ROOT / found[0], found[1])] == []
    )


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [
        page for page in MANUAL if f"]({page.relative_to(ROOT).as_posix()})" not in readme
    ] == []


def test_the_manual_stays_short():
    assert len(MANUAL) <= 22
    assert (
        sum(len(page.read_text().split()) for page in MANUAL if page.name != "rules.md") <= 36_000
    )


def test_the_api_page_has_every_public_signature():
    page = api_docs.PAGE.read_text()
    assert page == api_docs.page(), "run: python -m tools.api_docs"
    assert [name for name in api_docs.signatures() if f"`{name}(" not in page] == []


def test_the_api_page_has_every_public_name():
    owners = api_docs.OWNERS.values()
    public = [(owner, name) for owner in owners for name in getattr(owner, "__all__", ())]
    assert all(hasattr(owner, name) for owner, name in public)
    spans = " ".join(re.findall(r"`([^`]*)`", prose(api_docs.PAGE)))
    assert {name for _, name in public} <= set(re.findall(r"\w+", spans))

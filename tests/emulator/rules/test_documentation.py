import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import workbench as wb
from tools import rule_docs
from workbench.core.platform.capabilities import ALL_VERSIONS
from workbench.core.platform.ops import OPS

import nki.collectives as ncc
import nki.isa as nisa


def test_the_list_of_rules_is_current():
    assert rule_docs.PAGE.read_text() == rule_docs.page(), "run: python -m tools.rule_docs"


def test_importing_the_package_defines_every_rule_under_a_name_of_its_own():
    program = """if True:
        import gc, importlib, pkgutil, workbench
        from workbench.core.rules import RULES, Rule
        known = sorted(RULES)
        for room in ("analysis", "emulator", "operations", "runners"):
            package = importlib.import_module(f"workbench.{room}")
            for module in pkgutil.walk_packages(package.__path__, f"workbench.{room}."):
                importlib.import_module(module.name)
        names = sorted(rule.name for rule in gc.get_objects() if type(rule) is Rule)
        assert names == known, [n for n in names if n not in known or names.count(n) > 1]
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_name_accepts_one_rule_alone():
    rules = rule_docs.all_rules()
    assert {rule.name for rule in rules} & {r.code for r in rules if r.code != r.name} == set()
    assert all(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", rule.name) for rule in rules)


def test_all_evidence_belongs_to_a_rule():
    stored = tomllib.loads((Path(wb.__file__).parent / "core" / "evidence.toml").read_text())
    assert stored.keys() - {"sources"} <= {rule.name for rule in rule_docs.all_rules()}
    items = [item for name in stored.keys() - {"sources"} for item in stored[name]]
    keys = {"documented", "reported", "works", "mended", "chips", "nki", "address"}
    assert [item for item in items if not item.keys() <= keys] == []


def test_addresses_are_whole_and_reach_the_finding():
    cited = [
        (r, item.address) for r in rule_docs.all_rules() for item in r.evidence if item.address
    ]
    assert len(cited) > 200
    for rule, address in cited:
        assert re.fullmatch(r"https://[a-z.-]+/[\w./?=#-]+", address)
        assert f"<{address}>" in rule.finding("").evidence


def test_a_rule_s_name_leads_to_its_row():
    page = rule_docs.page()
    assert all(page.count(f'<a id="{rule.name}">') == 1 for rule in rule_docs.all_rules())


def test_the_page_on_findings_explains_every_code_of_ours():
    text = rule_docs.PAGE.with_name("findings.md").read_text()
    codes = {rule.code for rule in rule_docs.all_rules() if not rule.code.startswith("NCC_")}
    assert [code for code in codes if f"`{code}`" not in text] == []


def test_every_rule_holds_somewhere():
    places = [(chip, version) for chip in ("trn1", "trn2", "trn3") for version in ALL_VERSIONS]
    for rule in rule_docs.all_rules():
        assert any(rule.severity(*place) for place in places), rule.fault


@pytest.mark.parametrize("op", OPS)
def test_each_instruction_documents_its_cost(op):
    assert "\nCost:\n    " in getattr(nisa if op in nisa.__all__ else ncc, op).__doc__


def test_a_docstring_gives_the_operands_and_limits_that_are_checked():
    text = nisa.topk.__doc__
    assert "Available on: NKI 0.6 and later." in text
    assert "idx_dst: a tensor in SBUF, of uint32." in text
    assert "The n of topk is outside 8 to 65,535" in text
    assert "On GpSimd, 4 cycles for each element" in text

import ast
import re
import tomllib
from pathlib import Path

import pytest

import workbench as wb
from tools import rule_docs
from workbench.core.platform.capabilities import ALL_VERSIONS
from workbench.core.platform.ops import OPS
from workbench.core.rules import RULES

import nki.collectives as ncc
import nki.isa as nisa


def test_the_list_of_rules_is_current():
    assert rule_docs.PAGE.read_text() == rule_docs.page(), "run: python -m tools.rule_docs"


def strings_in(node):
    return {n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and type(n.value) is str}


def named_as_a_rule(node):
    """The expressions that stand where a rule's name must."""
    match node:
        case ast.Subscript(value=ast.Name(id="RULES"), slice=name):
            return [name]
        case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[name, *_]):
            return [name] if called in ("broke", "stop", "report", "is_new", "if_placing") else []
        case ast.Assign(targets=[ast.Name(id="rule")], value=name):
            return [name]
    return []


def test_the_code_applies_every_rule_and_names_no_other():
    trees = [ast.parse(file.read_text()) for file in Path(wb.__file__).parent.rglob("*.py")]
    pending = [name for tree in trees for node in ast.walk(tree) for name in named_as_a_rule(node)]
    named = set()
    for node in pending:
        if isinstance(node, ast.IfExp):
            pending += [node.body, node.orelse]
        elif isinstance(node, ast.Constant):
            named.add(node.value)
    assert len(named) > 150 and named <= RULES.keys()
    for_each_memory = {f"{s}-{f}" for s in ("sbuf", "psum") for f in ("cannot-fit", "must-spill")}
    assert RULES.keys() - for_each_memory <= set().union(*map(strings_in, trees))


def test_a_name_accepts_one_rule_alone():
    rules = rule_docs.all_rules()
    assert {rule.name for rule in rules} & {r.code for r in rules if r.code != r.name} == set()
    assert all(re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", rule.name) for rule in rules)


def test_every_rule_has_evidence_of_a_known_kind():
    stored = tomllib.loads((Path(wb.__file__).parent / "core" / "rules.toml").read_text())
    assert all(rule.evidence for rule in RULES.values())
    items = [item for name in RULES for item in stored[name]["evidence"]]
    keys = {"inherent", "documented", "reported", "works", "mended", "chips", "nki", "address"}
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
    assert "Available on: trn2 and later, NKI 0.6 and later." in text
    assert "idx_dst: a tensor in SBUF, of uint32." in text
    assert "The n of topk is outside 8 to 65,535" in text
    assert "On GpSimd, 4 cycles for each element" in text

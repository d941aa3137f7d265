"""Findings fold by rule, and one fault in a helper is printed once wherever findings are shown."""

import warnings

import numpy as np
import pytest

import workbench as wb
from workbench.core.findings import Finding, Findings, KernelError, fold, grouped

import nki
import nki.language as nl

X = np.ones((128, 4), np.float32)


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, buffer=nl.shared_hbm)
    nl.store(out, tile)
    return out


def two_faults(x):
    return stored(nl.divide(nl.load(x) + 1.0, 2.0))


def halve(tile):
    return nl.divide(tile, 2.0)


def three_callers(x):
    a = halve(nl.load(x))
    b = halve(a)
    return stored(halve(b))


def test_two_faults_with_one_code_on_one_line_stay_two():
    found = wb.run(two_faults, X).findings
    assert sorted(f.rule for f in found) == ["no-such-operator", "python-on-tensor"]
    assert all(f"error wont-compile [{f.rule}] " in repr(f) for f in found)


def test_a_general_rule_keeps_different_faults_apart_but_folds_their_repeats():
    messages = ("row 1 overflows", "row 12 overflows", "the shift is negative")
    found = [
        Finding("unverified-semantics", "warning", m, (("k.py", 3),), rule="undocumented-result")
        for m in messages
    ]
    assert [f.count for f in fold(found)] == [f.count for f in grouped(found)] == [2, 1]


def clean_failure(run):
    with pytest.raises(AssertionError) as raised:
        wb.testing.assert_clean(run)
    return str(raised.value)


def warned(_):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        nki.jit(three_callers)(X)
    return "\n".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "show",
    [
        str,
        clean_failure,
        warned,
        lambda run: str(KernelError(run.findings)),
        lambda run: str(run.timeline.findings),
        lambda run: run._repr_html_(),
        lambda run: run.timeline.findings._repr_html_(),
    ],
)
def test_a_fault_in_a_helper_is_shown_once_with_its_callers(show):
    run = wb.run(three_callers, X)
    text, (a, b, c) = show(run), (f"test_findings_shown.py:{f.stack[1][1]}" for f in run.findings)
    assert text.count("[no-such-operator]") == 1
    assert f"called from {a}, {b} and {c}" in text


def test_many_callers_are_counted():
    calls = [Finding("a", "error", "bad", (("k.py", 1), ("k.py", n))) for n in range(10, 20)]
    assert repr(*grouped(calls)).endswith("k.py:10, k.py:11, k.py:12 and 7 more; 10 times)")


def test_a_comment_on_one_caller_accepts_that_call_and_that_rule_alone():
    def kernel(x):
        a = halve(nl.load(x) + 1.0)  # workbench: allow[no-such-operator]
        return stored(halve(a))

    shown = grouped(wb.run(kernel, X).findings)
    assert [(f.rule, f.accepted, f.count) for f in shown] == [
        ("python-on-tensor", False, 1),
        ("no-such-operator", False, 1),
        ("no-such-operator", True, 1),
    ]


def test_causes_of_wrong_numbers_lead_the_warnings():
    kinds = [("wont-compile", "warning"), ("inexact-integer", "warning"), ("deadlock", "error")]
    shown = grouped(Finding(code, severity, "") for code, severity in kinds)
    assert [f.code for f in shown] == ["deadlock", "inexact-integer", "wont-compile"]


def test_a_misspelt_comment_is_a_finding_of_the_kernel_that_reaches_it():
    def kernel(x):
        return stored(nl.load(x))  # workbench: allow[no-such-operater, NCC_IXYZ001, fallback]

    (finding,) = wb.run(kernel, X).findings
    assert (finding.rule, finding.line) == ("unknown-allowance", kernel.__code__.co_firstlineno + 1)
    assert "the nearest is no-such-operator" in finding.message


def test_assert_clean_allows_by_name_or_code_and_refuses_other_words():
    run = wb.run(two_faults, X)
    wb.testing.assert_clean(run, allow="wont-compile")
    wb.testing.assert_clean(run, allow=["no-such-operator", "python-on-tensor"])
    with pytest.raises(AssertionError, match=r"1 finding:\n.*python-on-tensor"):
        wb.testing.assert_clean(run, allow="no-such-operator")
    with pytest.raises(ValueError, match="nearest is wont-compile"):
        wb.testing.assert_clean(run, allow="wont-compil")


def test_a_card_links_https_addresses_and_nothing_else():
    evidence = 'At <https://a.org/b?c="d"&e>, <javascript:alert(1)> and <b>'
    html = Findings([Finding("a", "error", "bad", evidence=evidence)])._repr_html_()
    assert html.count("<a ") == 1 and 'href="https://a.org/b?c=&#34;d&#34;&amp;e"' in html
    assert "&lt;javascript:alert(1)&gt; and &lt;b&gt;" in html

from types import SimpleNamespace

import pytest

from workbench.core.platform import capabilities
from workbench.core.platform.capabilities import Scope
from workbench.core.rules import Evidence, Rule


def of_kind(kind):
    return lambda source, chips="", nki="": Evidence(kind, source, Scope(chips, nki))


documented, inherent, reported, works = map(
    of_kind, ("documented", "inherent", "reported", "works")
)


def rule(*evidence, **options):
    return Rule("a-rule", "wont-compile", "A fault", evidence, "Mend it", **options)


@pytest.mark.parametrize(
    ("evidence", "severity"),
    [
        ([documented("a guide")], "error"),
        ([inherent("It cannot end")], "error"),
        ([reported("one")], "warning"),
        ([reported("one", nki="0.5"), reported("one", nki="0.6")], "warning"),
        ([reported("one", nki="0.5"), reported("another", nki="0.6")], "error"),
        ([documented("a guide"), works("a library")], "warning"),
        ([documented("a guide"), works("a library", "trn3")], "error"),
        ([documented("a guide", "trn1")], None),
        ([documented("a guide", nki="legacy-0.5 0.7")], "warning"),
        ([documented("a guide", nki="0.5"), works("a library", nki="0.6")], None),
        ([works("a library")], None),
    ],
)
def test_severity_follows_from_the_evidence(evidence, severity):
    assert rule(*evidence).severity("trn2", "0.6") == severity


def test_a_kernel_that_runs_gets_a_warning_whatever_the_evidence():
    assert rule(documented("a guide"), runs=True).severity("trn2", "0.6") == "warning"


def test_a_finding_gives_the_problem_the_doubt_and_the_cure():
    contested = rule(documented("a guide", nki="0.3+"), works("a library"))
    setting = SimpleNamespace(target="trn1", nki_version="0.7")
    (finding,) = contested.broken(setting, "it is wide", [("k.py", 3), ("k.py", 9)])
    assert finding.message == "it is wide. Sources differ: it works in a library. Mend it"
    assert (finding.file, finding.line, len(finding.stack)) == ("k.py", 3, 2)
    assert finding.evidence == "Documented in a guide (NKI 0.3 and later). Works in a library"
    assert contested.broken(SimpleNamespace(target="trn1", nki_version="legacy"), "") == ()


def test_a_scope_counts_inf2_as_trn1_and_reads_as_words():
    assert Scope("trn1").on("inf2") and not Scope("trn2+").on("inf2")
    assert str(Scope("trn2+", "0.3-0.5")) == "trn2 and later, NKI 0.3 to 0.5"
    assert [str(Scope(nki=nki)) for nki in ("", "legacy", "0.3 0.7")] == [
        "",
        "legacy NKI",
        "NKI 0.3, 0.7",
    ]


def test_the_parser_reads_kernels_up_to_0_6_and_on_request(monkeypatch):
    versions = ("legacy", "0.6", "0.7")
    assert [capabilities.uses_parser(version) for version in versions] == [False, True, False]
    monkeypatch.setenv("NKI_COMPILER_FRONTEND", "custom")
    assert [capabilities.uses_parser(version) for version in versions] == [False, True, True]

import re
from pathlib import Path

import pytest

import workbench as wb
from tests.standins.kernels import X, scale
from workbench.core.platform import environment


@pytest.mark.parametrize(
    "flags",
    [
        "--target trn3",
        "--target=trn3",
        "-O1 --target trn2 --target trn3 --lnc 1",
        "'--target trn3'",
    ],
)
def test_the_compilers_flag_sets_the_default_target(monkeypatch, flags):
    monkeypatch.setenv("NEURON_CC_FLAGS", flags)
    assert wb.run(scale, X).target == "trn3"
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn2")
    assert wb.run(scale, X).target == "trn2"


def test_a_bad_target_names_its_origin(monkeypatch):
    monkeypatch.setenv("NEURON_CC_FLAGS", "--target banana")
    with pytest.raises(ValueError, match="--target in NEURON_CC_FLAGS: unknown target"):
        wb.run(scale, X)


@pytest.mark.parametrize(
    ("flags", "disabled"),
    [("", False), ("--disable-dge", True), ("--disable-dge -O1", True), ("--disable-dgex", False)],
)
def test_a_flag_without_a_value(flags, disabled):
    assert (
        environment.split_flags(flags, "--disable-dge")[0] == [("--disable-dge", "")]
    ) is disabled


def test_every_variable_is_on_the_manuals_page():
    root = Path(__file__).parents[3]
    source = "".join(file.read_text() for file in (root / "workbench").rglob("*.py"))
    names = set(re.findall(r'"((?:WORKBENCH|NEURON|NKI|TRNRAND)_[A-Z_]+)"', source))
    page = (root / "docs/api.md").read_text()
    assert len(names) > 20 and {name for name in names if f"`{name}`" not in page} == set()

import itertools
import shlex

import pytest

import workbench as wb
from workbench.core.platform.environment import with_lnc

VARIABLE, FLAGS = "NEURON_LOGICAL_NC_CONFIG", "NEURON_CC_FLAGS"


def codes(report):
    return {finding.code for finding in report.findings}


def apply(fix, grid, env):
    """Make the changes as a user at a shell would."""
    env = dict(env)
    for change in fix:
        verb, what, *_ = shlex.split(change)
        if verb == "export":
            name, _, value = what.partition("=")
            env[name] = value
        elif verb == "unset":
            del env[what]
        else:
            grid = int(what[len("kernel[")]) if "[" in what else None
    return grid, env


@pytest.mark.parametrize("version", ["0.6", "0.7"])
@pytest.mark.parametrize("target", ["trn1", "inf2", "trn2", "trn3"])
def test_the_whole_matrix_and_that_each_fix_works(target, version):
    most = 1 if target in ("trn1", "inf2") else 2
    for grid, variable, flag in itertools.product((None, 1, 2, 3), repeat=3):
        env = {VARIABLE: str(variable or ""), FLAGS: f"-O1 --lnc={flag} --x='a b'" if flag else ""}
        kernel = grid or (variable if version == "0.7" else None) or 1
        compiler = flag or variable or most
        expected = {"NCC_EVRF066"} if kernel != compiler else set()
        if max(kernel, compiler) > most or variable == 3:
            expected.add("NCC_EARG001")

        report = wb.check_lnc(target, grid, env, nki_version=version)
        assert (report.kernel_lnc, report.compiler_lnc) == (kernel, compiler)
        assert codes(report) == expected
        assert report.ok == (not expected) == (not report.fix)
        new_grid, new_env = apply(report.fix, grid, env)
        fixed = wb.check_lnc(target, new_grid, new_env, nki_version=version)
        assert fixed.ok, report
        assert not flag or {"-O1", "--x=a b"} <= set(shlex.split(new_env[FLAGS]))


@pytest.mark.parametrize(
    "flags",
    [
        *(f"{n}{s}1" for n in ("--lnc", "-lnc", "--logical-nc-config") for s in ("=", " ", " = ")),
        "--lnc='1'",
        '--lnc "1"',
        '"--lnc 1"',
        '"--target trn2 --lnc=1"',
        "  --target=trn2\t--lnc   1 \r\n",
        "--target trn2 \\\n --lnc=1",
        "--lnc=2 --logical-nc-config 1",
        "--lnc=1 --tensorizer-options='--lnc=2 --other'",
    ],
)
def test_every_spelling_of_the_flag(flags):
    assert wb.check_lnc("trn2", env={FLAGS: flags}).compiler_lnc == 1
    assert wb.check_lnc("trn2", env={FLAGS: with_lnc(flags, 2)}).compiler_lnc == 2


@pytest.mark.parametrize("flags", ["", "  ", "--lnc-aware=1", "--cache_dir=/data/--lnc=1", "''"])
def test_other_options_are_not_the_flag(flags):
    assert wb.check_lnc("trn2", 2, {FLAGS: flags, VARIABLE: " "}).ok


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ({VARIABLE: "two"}, "'two'"),
        ({VARIABLE: "3"}, "LNC 3"),
        ({VARIABLE: "0"}, "LNC 0"),
        ({VARIABLE: "2.0"}, "'2.0'"),
        ({FLAGS: "--lnc=two"}, "'two'"),
        ({FLAGS: "--lnc -1"}, "LNC -1"),
        ({FLAGS: "--lnc --verbose"}, "no value"),
        ({FLAGS: "--lnc='2"}, "no closing quotation"),
    ],
)
def test_a_bad_value_is_named(env, named):
    report = wb.check_lnc("trn2", 2, env)
    assert not report.ok
    assert named in report.findings[0].message


@pytest.mark.parametrize("target", ["TRN2", " Gen3 ", "trn2.48xlarge", "ml.trn2u.48xlarge"])
def test_target_aliases(target):
    assert wb.check_lnc(target, env={VARIABLE: ' "2" '}).target == "trn2"


def test_the_environment_is_the_default_but_an_empty_one_is_kept(monkeypatch):
    monkeypatch.setenv(VARIABLE, "2")
    assert wb.check_lnc("trn2").ok
    assert not wb.check_lnc("trn2", env={}).ok


def test_kernels_of_one_graph_share_a_degree():
    report = wb.check_lnc("trn2", {"norm": 2, "rope": 1, "mlp": None}, {VARIABLE: "2"})
    assert report.kernel_lnc is None
    assert [finding.message.split()[0] for finding in report.findings] == ["rope"]
    assert report.fix == ("write rope(...) for rope[1](...)",)
    assert wb.check_lnc("trn2", [2, 2], {}).ok


def test_the_text_says_where_each_value_came_from():
    text = repr(wb.check_lnc("trn2", env={VARIABLE: "2", FLAGS: "--lnc 1"}))
    assert f"kernel(...)  2  from {VARIABLE}" in text
    assert f"compiler     1  from --lnc=1 in {FLAGS}" in text
    assert f"fix: unset {FLAGS}" in text


def test_a_runtime_that_differs_gets_a_note():
    report = wb.check_lnc("trn2", env={FLAGS: "--lnc=1"})
    assert report.ok
    assert f"export {VARIABLE}=1" in report.notes[0]


@pytest.mark.parametrize(
    "arguments", [("trn9",), ("trn2", "two"), ("trn2", True), ("trn2", 0), ("trn2", 1, "A=1")]
)
def test_bad_arguments(arguments):
    with pytest.raises((TypeError, ValueError), match=r"trn9|grid|env"):
        wb.check_lnc(*arguments)


def test_the_card_keeps_the_user_s_text_as_text():
    card = wb.check_lnc("trn2", {"<b>rope": 1}, {})._repr_html_()
    assert "&lt;b&gt;rope" in card
    assert f"export {VARIABLE}=1" in card


def test_a_run_and_the_check_read_one_nki_version(monkeypatch):
    monkeypatch.setenv("WORKBENCH_NKI_VERSION", "0.5")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    report = wb.check_lnc("trn2")
    assert report.nki_version == wb.run(lambda: None, target="trn2").nki_version == "0.5"
    assert report.kernel_lnc == 1

"""The defaults for runner, target, LNC and version, and when an operation falls back."""

import functools

import numpy as np
import pytest

import workbench as wb
from tests.standins.kernels import X, apply, scale
from tests.standins.machine import HERE, make_environment
from workbench.operations.launching import KernelCall, run_operation
from workbench.runners import dispatch
from workbench.runners.dispatch import choose_settings

import nki.language as nl


def chosen(**options):
    settings = choose_settings(**options)
    return settings.runner, settings.target.name, settings.lnc, settings.nki_version


@pytest.fixture
def laptop(machine, monkeypatch):
    monkeypatch.delenv("WORKBENCH_SDK_PYTHON")
    return machine


def test_defaults_without_an_sdk(laptop, monkeypatch):
    assert chosen() == ("emulator", "trn1", 1, "0.8")
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "gen3")
    monkeypatch.setenv("NEURON_LOGICAL_NC_CONFIG", "2")
    monkeypatch.setenv("WORKBENCH_RUNNER", "reference")
    assert chosen() == ("reference", "trn2", 2, "0.8")
    assert chosen(runner="emulator", target="trn3", lnc=1) == ("emulator", "trn3", 1, "0.8")
    assert wb.run(scale[1], X, runner="emulator").lnc == 1


def test_auto_takes_the_device_only_when_it_can_run_the_call(machine):
    assert chosen() == ("emulator", "trn1", 1, "0.6")
    machine.add_chip("Trn2")
    assert chosen() == ("hardware", "trn2", 1, "0.6")
    assert chosen(target="trn3")[0] == chosen(nki_version="0.3")[0] == "emulator"
    with pytest.raises(ValueError, match="this machine has trn2"):
        choose_settings("hardware", target="trn3")
    with pytest.raises(ValueError, match=r"the SDK has NKI 0\.6"):
        choose_settings("simulator", nki_version="0.3")


def test_the_machine_images_newest_working_environment_is_found(laptop):
    for name, version, sdk in (("a", "0.5.0", True), ("b", "0.6.0", True), ("c", "0.10.0", False)):
        packages = make_environment(laptop.folder / f"opt/venv_{name}", *[HERE / "sdk"] * sdk)
        (packages / f"nki-{version}.dist-info").mkdir()
    wb.run(scale, X, runner="simulator")
    assert laptop.records("launches")[0]["python"] == str(laptop.folder / "opt/venv_b/bin/python")


@pytest.mark.parametrize("runner", ["simulator", "hardware"])
def test_a_named_runner_without_an_sdk_is_refused(laptop, monkeypatch, runner):
    monkeypatch.setenv("WORKBENCH_SDK_PYTHON", str(laptop.folder / "absent"))
    with pytest.raises(ValueError, match=r"needs AWS's Neuron SDK.*does not start"):
        wb.random.bits(4, seed=0, runner=runner)


def test_an_sdk_that_is_too_old_is_refused_until_it_is_repaired(laptop, monkeypatch):
    make_environment(laptop.folder / "old", HERE / "sdk")
    monkeypatch.setenv("WORKBENCH_SDK_PYTHON", str(laptop.folder / "old"))
    monkeypatch.setenv("STANDIN_VERSION", "0.2.0")
    with pytest.raises(ValueError, match=r"older than 0\.3"):
        choose_settings("simulator")
    monkeypatch.setenv("STANDIN_VERSION", "1.4.0")
    assert choose_settings("simulator").nki_version == "1.4"


def test_trnrands_variable_selects_the_simulator_if_it_imports(machine, monkeypatch):
    monkeypatch.setenv("TRNRAND_USE_SIMULATOR", "1")
    machine.add_chip()
    assert chosen()[0] == "simulator"
    monkeypatch.delenv("WORKBENCH_SDK_PYTHON")
    with pytest.warns(RuntimeWarning, match="has a Neuron device, but runner='auto' emulates"):
        assert chosen()[0] == "emulator"


def double(runner="auto", **options):
    def plan():
        return KernelCall(scale, (X,), lambda output: output)

    return run_operation(
        "double", choose_settings(runner, **options), plan, lambda: X * 2, 'method="plain"'
    )


@pytest.fixture
def failing_device(machine):
    machine.add_chip()
    machine.fault("compile-error")


def test_under_auto_a_failed_operation_falls_back_with_a_warning(failing_device):
    with pytest.warns(RuntimeWarning, match=r"failed on the hardware runner.*NCC_IBIR229"):
        run = double()
    assert (run.runner, run.findings[0].code) == ("reference", "fallback")
    np.testing.assert_array_equal(run.output, X * 2)


def test_a_call_past_the_emulators_limit_is_refused_and_does_not_fall_back(laptop):
    with pytest.raises(wb.KernelError, match=r"emulator-limit.*WORKBENCH_MAX_"):
        wb.random.normal(2**30, seed=0)


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("WORKBENCH_REQUIRE_NKI", "1", {}),
        ("TRNRAND_REQUIRE_NKI", "1", {}),
        ("WORKBENCH_RUNNER", "hardware", {}),
        ("WORKBENCH_REQUIRE_NKI", "0", {"runner": "hardware"}),
        ("WORKBENCH_REQUIRE_NKI", "0", {"lnc": 2}),
    ],
)
def test_nothing_falls_back_when_the_kernel_is_required(
    failing_device, monkeypatch, name, value, options
):
    monkeypatch.setenv(name, value)
    with pytest.raises(wb.KernelError, match="NCC_"):
        double(**options)


@pytest.mark.parametrize(
    "name",
    [
        "WORKBENCH_RUNNER",
        "WORKBENCH_NKI_VERSION",
        "NEURON_PLATFORM_TARGET_OVERRIDE",
        "NEURON_LOGICAL_NC_CONFIG",
        "TRNRAND_USE_SIMULATOR",
    ],
)
def test_a_bad_variable_is_named(laptop, monkeypatch, name):
    monkeypatch.setenv(name, "banana")
    with pytest.raises(ValueError, match=name):
        choose_settings()


def test_a_kernel_has_no_reference():
    with pytest.raises(ValueError, match="only for built-in operations"):
        wb.run(scale, X, runner="reference")


def test_under_auto_a_wrong_output_falls_back_and_names_a_safer_method(machine, monkeypatch):
    monkeypatch.setenv("WORKBENCH_MEASURE", "0")
    machine.add_chip()
    machine.fault("zeros")
    with pytest.warns(RuntimeWarning, match=r'Try method="plain".*output\[0, 1\] is 0.0, not 2.0'):
        run = double()
    assert [finding.code for finding in run.findings] == ["fallback", "device-differs"]
    np.testing.assert_array_equal(run.output, X * 2)
    assert not double("hardware").output.any()
    monkeypatch.setenv("WORKBENCH_REQUIRE_NKI", "1")
    with pytest.raises(wb.KernelError, match="device-differs"):
        double()


def test_a_built_in_that_fails_on_the_emulator_never_falls_back(laptop):
    def plan():
        return KernelCall(scale, (X, "no number"), lambda out: out)

    with pytest.raises(wb.KernelError):
        run_operation("broken", choose_settings(), plan, lambda: X)


def test_a_new_runner_is_one_row(monkeypatch):
    def echo(function, args, kwargs, settings):
        return wb.Run("echo", args[0], settings.runner, "trn1", 1, "0.7")

    monkeypatch.setitem(dispatch.RUNNERS, "echo", dispatch.Runner(echo))
    assert wb.run(scale, X, runner="echo").output is X
    assert list(wb.compare(scale, X).differences) == ["echo"]


def times_lnc(x, lnc=1):
    return apply(x, nl.multiply, float(lnc))


def test_an_option_that_shadows_the_kernels_parameter_is_reported():
    with pytest.warns(RuntimeWarning, match=r"functools.partial\(kernel, lnc=") as caught:
        run = wb.run(times_lnc, X, lnc=2, target="trn2")
    assert caught[0].filename == __file__ and np.array_equal(run.output, X)
    with pytest.raises(TypeError, match="own parameter 'target'"):
        wb.estimate(lambda x, target: x, X, target=X)


def test_both_can_be_passed():
    for call in ((functools.partial(times_lnc, lnc=3), X), (times_lnc, X, 3)):
        run = wb.run(*call, lnc=2, target="trn2")
        assert (run.kernel, run.lnc) == ("times_lnc", 2) and np.array_equal(run.output, X * 3)
    assert wb.run(functools.partial(scale[2], factor=3.0), X, target="trn2").lnc == 2


def test_a_built_in_is_never_legacy():
    with pytest.raises(ValueError, match="cannot be 'legacy'"):
        wb.random.bits(4, seed=0, nki_version="legacy")

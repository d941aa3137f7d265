import dataclasses
import json
import runpy
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.small_kernels import double, gather, ramp
from workbench.analysis.profiles import MeasuredInstruction, Profile
from workbench.core.trace import Region
from workbench.runners.run import Measurement

import nki.isa as nisa
import nki.language as nl

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1.wbrun"
STEP = MeasuredInstruction("vector", 0, "TENSOR_SCALAR", 10.0, 70.0, "kernel.py", 7)
PROFILE = Profile(1500.0, {"vector": 60.0}, (STEP,), "trn2.3xlarge", ("a note",))
MEASURED = Measurement(1500.0, 4e9, 3e9, PROFILE)


def looping(x):
    tile = nl.load(x)
    for _ in nl.dynamic_range(2):
        add_one(tile)
    nl.store(x, tile)


def add_one(tile):
    nisa.tensor_scalar(tile, tile, nl.add, 1.0)


def contents(value):
    """Every field, found by reflection, so that one which `save` forgets fails the comparison."""
    if dataclasses.is_dataclass(value):
        return {f.name: contents(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: contents(part) for key, part in value.items()}
    if isinstance(value, Region | tuple | list):
        return isinstance(value, tuple), [contents(part) for part in value]
    return repr(value) if isinstance(value, float) else value


def bare_run(output):
    return wb.Run("kernel", output, "hardware", "trn2", 2, "0.6")


def rewritten(path, name, change):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    record = json.loads(members[name])
    change(record)
    members[name] = json.dumps(record)
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in members.items():
            archive.writestr(member, content)
    return path


@pytest.fixture
def path(tmp_path):
    wb.save(wb.run(double, ramp()), tmp_path / "run.wbrun")
    return tmp_path / "run.wbrun"


@pytest.mark.parametrize(
    "make",
    [
        lambda: wb.run(double, ramp(10, ml_dtypes.bfloat16)),
        lambda: wb.run(double, np.full((2, 4), 2**24 + 1, np.int32)),
        lambda: wb.run(gather, ramp(), np.array([[3], [0]], np.int32)),
        lambda: wb.run(double, wb.PerRank([ramp(), -ramp()])),
        lambda: wb.random.normal(1000, seed=0, target="trn2", lnc=2),
        lambda: wb.run(looping, ramp(), target="trn2"),
        lambda: wb.random.bits(0, seed=0),
        lambda: wb.random.bits(5, seed=0, runner="reference"),
        lambda: wb.reduce.segment_sum(1, np.arange(300) % 7, 7, shards=2),
    ],
)
def test_a_run_comes_back_whole(make, tmp_path):
    run = make()
    wb.save(run, tmp_path / "run")
    loaded = wb.load(tmp_path / "run")
    assert loaded._repr_html_() == run._repr_html_()
    if run.trace is not None:
        run.trace.sources = loaded.trace.sources  # of which only a part is stored
    assert contents(loaded) == contents(run)
    assert repr(loaded.timeline) == repr(run.timeline)


def test_every_kind_of_output_and_measured_times_come_back(tmp_path):
    output = {
        "arrays": (ramp(dtype=ml_dtypes.float8_e4m3).T, np.zeros((0, 3), bool), np.array(2.5)),
        ("tuple", 1): [None, "text", 2**70, float("nan"), -np.inf, np.uint32(7)],
    }
    run = dataclasses.replace(bare_run(output), measured=MEASURED)
    wb.save(run, str(tmp_path / "run"))
    assert contents(wb.load(tmp_path / "run")) == contents(run)


def test_a_file_of_version_1_opens():
    # An emulated run, to which made-up times were added so that the file has every record.
    run = wb.load(FIXTURE)
    assert (run.kernel, run.target, run.measured.device_ns) == ("double", "trn2", 1500.0)
    assert run.output.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(run.output[:, :8], 2 * ramp(10)[:, :8])
    assert [finding.code for finding in run.findings] == ["unwritten-output"]
    assert [step.op for step in run.trace[:3]] == ["dma_copy", "tensor_scalar", "dma_copy"]
    assert "tensor_scalar" in run.trace.source_line(run.trace[1].file, run.trace[1].line)
    assert run.timeline.total_ns > 0
    assert run.trace[1].stack == ((run.trace[1].file, run.trace[1].line),)
    assert run.measured.device_ns + run.measured.host_ns == 2_000_000  # its warm call


@pytest.mark.parametrize("version", [2, 3])
def test_a_file_of_a_later_version_opens(version):
    run = wb.load(FIXTURE.with_name(f"run-v{version}.wbrun"))  # with made-up times too
    (finding,) = run.findings
    assert (finding.code, finding.accepted) == ("non-finite", True) and "IEEE" in finding.evidence
    assert finding.stack == (("kernels.py", 6), ("kernels.py", 13))
    assert [step.loops for step in run.trace] == [(), ((0, 0),), ((0, 1),), ()]
    assert (run.trace.loops[0].iterations, run.trace.compiler_flags) == (2, ("--disable-dge",))
    assert contents(run.measured) == contents(MEASURED)
    assert "non-finite" in run._repr_html_() and run.timeline.total_ns > 0


@pytest.mark.parametrize("output", [object(), np.array([{}]), np.array(["text"])])
def test_a_failed_save_leaves_the_old_file(path, output):
    before = path.read_bytes()
    with pytest.raises(TypeError, match="are stored"):
        wb.save(bare_run([ramp(), output]), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_newer_file_says_to_upgrade(path):
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        wb.load(rewritten(path, "header.json", lambda header: header.update(version=4)))


def test_damage_anywhere_is_refused_or_harmless(path):
    whole, expected = path.read_bytes(), contents(wb.load(path))
    for at in range(0, len(whole), 7):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert contents(wb.load(path)) == expected  # a field that zip files do not use
            except ValueError as error:
                assert str(path) in str(error)


@pytest.mark.parametrize(
    "change",
    [
        lambda run: run.pop("findings"),
        lambda run: run.update(lnc="two"),
        lambda run: run["output"]["array"].update(dtype="object"),
        lambda run: run["output"]["array"].update(shape=[10**12]),
        lambda run: run["trace"]["instructions"][0].update(reads=[999]),
        lambda run: run["trace"]["instructions"][0].update(after=[999]),
        lambda run: run["trace"]["instructions"][0].update(op="teleport"),
        lambda run: run["trace"]["instructions"][0].update(core=1),
        lambda run: run["trace"]["regions"][0].update(strides=[]),
        lambda run: run["trace"]["regions"][0].update(shape=[4, 10**12]),
        lambda run: run["trace"]["regions"][0].update(shape=[1], strides=[1], offset=32),
        lambda run: run["trace"]["buffers"][0].update(row_bytes=0),
        lambda run: run["trace"].update(target="trn9"),
    ],
)
def test_a_record_that_makes_no_sense_is_damage(path, change):
    with pytest.raises(ValueError, match="is damaged"):
        wb.load(rewritten(path, "run.json", change))


def test_damage_names_its_field(path):
    with pytest.raises(ValueError, match=r"Expected `int`, got `str` - at `\$.lnc`"):
        wb.load(rewritten(path, "run.json", lambda run: run.update(lnc="two")))


def test_a_file_past_the_memory_limit_is_refused(path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_MAX_BYTES", "1000")
    with pytest.raises(ValueError, match="raise WORKBENCH_MAX_BYTES"):
        wb.load(path)


def test_a_bad_memory_limit_is_not_taken_for_damage(path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_MAX_BYTES", "plenty")
    with pytest.raises(ValueError, match=r"^WORKBENCH_MAX_BYTES must be a positive number"):
        wb.load(path)


def test_mistaken_arguments_are_named(path):
    with pytest.raises(TypeError, match="a Run and then a path"):
        wb.save(path, wb.load(path))
    with pytest.raises(FileNotFoundError, match="no folder"):
        wb.save(wb.load(path), path.parent / "missing" / "run")
    with pytest.raises(OSError, match="not a regular file"):
        wb.save(wb.load(path), path.parent)
    with pytest.raises(FileNotFoundError):
        wb.load(path.parent / "missing")


SCRIPT = """
import workbench as wb, nki.language as nl
TOKEN = "made-up secret"

def main(x):
    password = "made-up password"

    def helper(x):
        return nl.load(x)  # kept

    def copy(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(out, helper(x))
        return out

    return wb.run(copy, x)
"""


def test_only_the_functions_on_the_stacks_are_stored(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    run = runpy.run_path(str(tmp_path / "script.py"))["main"](ramp())
    wb.save(run, tmp_path / "run")
    with zipfile.ZipFile(tmp_path / "run") as archive:
        assert not any(b"made-up" in archive.read(name) for name in archive.namelist())
    loaded = wb.load(tmp_path / "run")
    assert loaded.trace.source_line(*loaded.trace[0].stack[0]) == "return nl.load(x)  # kept"
    assert repr(loaded.timeline.by_function) == repr(run.timeline.by_function)

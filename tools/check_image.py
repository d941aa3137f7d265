"""Run `workbench doctor` and notebooks on stand-ins of AWS's machine images.

The stand-in's "device" computes on the emulator, in the SDK's own Python, so this checks the way
to a device and no device. By default the tour runs on each image, and every notebook and
`pytest -m neuron` on the newest.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from tests.standins.machine import HERE, IMAGES, Machine  # noqa: E402

TOUR = ROOT / "notebooks/00-tour.ipynb"
NEWEST, WITHOUT_NRTPY = "2.34", "2.32"  # whose NKI has a runtime of its own

# What a notebook prints if a run on the device went wrong, though the notebook went on.
TROUBLE = ("failed on the hardware runner", "runner and the emulator differ", "Full log:")


def check_doctor(release: str, has_runtime: bool) -> str:
    command = [sys.executable, "-m", "workbench", "doctor"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = " ".join(done.stdout.split())
    claims = {
        f"NKI {IMAGES[release]}.0": True,
        "newer than this workbench": release == "later",
        "hardware are usable": has_runtime,
        "auto hardware": has_runtime,
        'pip install "nrtpy==': not has_runtime,
    }
    return "" if all((claim in report) == holds for claim, holds in claims.items()) else report


def check_notebook(path: Path, folder: Path) -> str:
    notebook = nbformat.read(path, as_version=4)
    try:
        NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    except CellExecutionError as error:
        return str(error)
    shown = json.dumps([cell.get("outputs") for cell in notebook.cells])
    return "".join(shown[max(at - 400, 0) : at + 400] for t in TROUBLE if (at := shown.find(t)) > 0)


def check_image(release: str, nrtpy: bool, notebooks: list[Path]) -> bool:
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        folder = Path(scratch)
        machine = Machine(folder, "unused", patch)
        machine.make_image(nrtpy, release)
        machine.use_whole_api()
        machine.extend_to_child_processes()
        patch.setenv("HOME", scratch)
        patch.setenv("TMPDIR", str(folder / "jobs"))
        faults = [check_doctor(release, nrtpy or release == WITHOUT_NRTPY)]
        print(f"{release}, {'with' if nrtpy else 'no'} nrtpy: doctor {faults[0] or 'is right'}")
        for path in notebooks:
            before, start = len(machine.records("launches")), time.monotonic()
            faults.append(check_notebook(path, folder))
            launches = machine.records("launches")[before:]
            processes = len({launch["pid"] for launch in launches})
            if path == TOUR and nrtpy and processes != 1:
                faults[-1] += "the tour must start one SDK process"
            outcome = f"FAILED\n{faults[-1]}" if faults[-1] else "ok"
            counts = f"{len(launches)} compiles or simulations, {processes} SDK processes"
            print(
                f"  {path.name}: {counts}, {time.monotonic() - start:.0f} s, {outcome}", flush=True
            )
    return not any(faults)


def check_device_tests() -> bool:
    """In two parts, as the stand-in of native PyTorch cannot share a process with the real one."""
    passed = []
    for file in ("test_kernels.py", "test_lnc.py"):
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            machine = Machine(Path(scratch), "unused", patch)
            machine.make_image(True, NEWEST, "Trn2")
            if file == "test_kernels.py":
                machine.use_whole_api()
            else:
                for paths in Path(scratch).glob("opt/*/lib/*/site-packages/standins.pth"):
                    paths.write_text(f"{HERE / 'sdk'}\n{HERE / 'native_torch'}")
            machine.extend_to_child_processes()
            command = [
                sys.executable,
                "-m",
                "pytest",
                "-qrs",
                "-m",
                "neuron",
                f"tests/device/{file}",
            ]
            done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
            passed.append(done.returncode == 0 and "skipped" not in done.stdout)
            print(f"{file}: {done.stdout.splitlines()[-1] if passed[-1] else done.stdout}")
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="run these on each image")
    parser.add_argument("--image", choices=IMAGES, help="only this one")
    arguments = parser.parse_args()
    every = sorted((ROOT / "notebooks").glob("*.ipynb"))
    passed = []
    for release in [arguments.image] if arguments.image else IMAGES:
        chosen = [path.resolve() for path in arguments.notebooks]
        if release != WITHOUT_NRTPY:  # as the image comes, and then mended
            passed.append(check_image(release, False, []))
        chosen = chosen or (every if release == NEWEST else [TOUR])
        passed.append(check_image(release, release != WITHOUT_NRTPY, chosen))
    if not arguments.notebooks and arguments.image in (None, NEWEST):
        passed.append(check_device_tests())
    sys.exit(not all(passed))

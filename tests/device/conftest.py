"""`pytest -m neuron` runs this folder on a device, and `-m nki_simulator` on AWS's simulator."""

import pytest

from workbench.core.platform.installed_sdk import find_sdk
from workbench.runners.dispatch import usable_runners
from workbench.runners.emulate import emulator_settings


@pytest.fixture(
    params=[
        pytest.param("hardware", marks=pytest.mark.neuron),
        pytest.param("simulator", marks=pytest.mark.nki_simulator),
    ]
)
def runner(request):
    settings = emulator_settings()
    if find_sdk() is None:
        pytest.skip("AWS's Neuron SDK is not installed; see `workbench doctor`")
    if request.param not in usable_runners(settings):
        pytest.skip(f"no {request.param} for {settings.target.name} here; see `workbench doctor`")
    return request.param

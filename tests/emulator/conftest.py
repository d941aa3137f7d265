"""Every kernel of the emulator's tests, of either API, is also replayed."""

import pytest

from workbench.analysis.checks import source
from workbench.emulator.machine.replay import replay
from workbench.emulator.machine.watchers import Watcher
from workbench.runners import emulate


class Results(Watcher):
    def wants(self, position):
        return False


@pytest.fixture(autouse=True)
def a_replay_gives_the_bits_of_the_first_pass(monkeypatch):
    search = emulate.non_finite_findings

    def compare_and_search(trace, results, inputs):
        replay(trace, inputs, again := Results())
        bits = {region.buffer: t._storage.bytes.tobytes() for region, t in again.results}
        for tensor in results:
            assert bits[tensor._region.buffer] == tensor._storage.bytes.tobytes()
        return search(trace, results, inputs)

    monkeypatch.setattr(emulate, "non_finite_findings", compare_and_search)


@pytest.fixture
def any_python(monkeypatch):
    """For kernels in Python that the parser of NKI 0.6 and earlier would refuse, as lambdas are."""
    monkeypatch.setattr(source, "kernel_definitions", lambda *given: [])

import pytest

from workbench.analysis.checks import source


@pytest.fixture(autouse=True)
def any_python(monkeypatch):
    """The tables are lambdas, which the parser of NKI 0.6 and earlier would refuse."""
    monkeypatch.setattr(source, "kernel_definitions", lambda *given: [])

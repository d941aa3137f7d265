"""Assertions for kernels' tests. `pytest -p workbench.testing` also loads the pytest plugin."""

from workbench.studies.correctness import assert_clean, assert_close

__all__ = ["assert_clean", "assert_close"]

pytest_plugins = ["workbench.studies.pytest_plugin"]

"""Settings for `pytest --nbval notebooks/`, kept here so that other runs do not need nbval."""

from pathlib import Path


def pytest_collectstart(collector):
    options = collector.config.option
    options.nbval_current_env = True
    options.nbval_sanitize_with = str(Path(__file__).with_name("sanitize.cfg"))
    if hasattr(collector, "skip_compare"):
        # Widget ids change with every run. Their text forms are still compared.
        collector.skip_compare += ("application/vnd.jupyter.widget-view+json",)

"""Pictures. Each is a matplotlib figure that shows in a notebook by itself."""

from workbench.display.plots.fabric import topology
from workbench.display.plots.multiply import long_multiplication
from workbench.display.plots.studies import validation
from workbench.display.plots.style import PALETTE, figure
from workbench.display.plots.timeline import cost_by_line, cost_by_stage, occupancy, roofline
from workbench.display.widgets.explorer import explore
from workbench.display.widgets.timeline import timeline, timelines

__all__ = [
    "PALETTE",
    "cost_by_line",
    "cost_by_stage",
    "explore",
    "figure",
    "long_multiplication",
    "occupancy",
    "roofline",
    "timeline",
    "timelines",
    "topology",
    "validation",
]

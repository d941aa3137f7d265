"""Pictures. Each is a matplotlib figure that shows in a notebook by itself."""

from workbench.display.explorer import explore
from workbench.display.fabric_plots import topology
from workbench.display.multiply_plots import long_multiplication
from workbench.display.style import PALETTE, figure
from workbench.display.timeline_plots import (
    cost_by_line,
    cost_by_stage,
    occupancy,
    roofline,
    timeline,
    timelines,
)
from workbench.display.validation_plots import validation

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

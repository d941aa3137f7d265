"""The one look of every picture."""

import io
from collections.abc import Callable
from typing import Any

from cycler import cycler
from matplotlib.figure import Figure

from workbench.core.process.frames import brief_interrupts

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
PURPLE, SKY, YELLOW, GREY = "#CC79A7", "#56B4E9", "#F0E442", "#7F7F7F"
PALETTE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY, YELLOW)
LANE_COLOURS = {
    "tensor": BLUE,
    "vector": GREEN,
    "scalar": ORANGE,
    "gpsimd": PURPLE,
    "dma": SKY,
    "dma issue": "#A9D8F4",
    "sync": GREY,
    "collective": RED,
}
SEQUENTIAL = "cividis"
_DPI = 90


class Picture(Figure):
    """A figure that shows in a notebook by itself, with a stable text form and no pyplot state."""

    description = ""
    make_live: Callable[..., Any] | None = None  # makes a widget that responds to the pointer

    @brief_interrupts()
    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=_DPI, metadata={"Software": None})
        return png.getvalue()

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.make_live and self.make_live()._repr_mimebundle_(**options)

    def __repr__(self) -> str:
        return f"<picture: {self.description}>"

    __str__ = __repr__


def figure(
    description: str,
    rows: int = 1,
    columns: int = 1,
    size: tuple[float, float] = (7.0, 3.4),
    **subplot_options: Any,
) -> tuple[Picture, Any]:
    """A matplotlib figure and its axes. `description` is its text form."""
    # An opaque white ground keeps the labels legible in JupyterLab's dark theme too.
    picture = Picture(figsize=size, dpi=_DPI, layout="constrained", facecolor="white")
    picture.description = description
    axes = picture.subplots(rows, columns, **subplot_options)
    for panel in picture.axes:
        panel.set_prop_cycle(cycler(color=PALETTE))
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
        panel.grid(color="#E6E6E6")
    return picture, axes


def literal(label: str) -> str:
    """A user's text, which matplotlib must not read as a formula."""
    return label.replace("$", r"\$")


def log_axes(axes: Any, xlabel: str, ylabel: str) -> None:
    """With plain numbers: typesetting powers of ten takes longer than the rest of the picture."""
    axes.set(xscale="log", yscale="log", xlabel=xlabel, ylabel=ylabel)
    axes.minorticks_off()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.10g}")

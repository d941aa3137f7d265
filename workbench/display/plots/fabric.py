"""Pictures of the fabric."""

from typing import Any

from matplotlib.patches import Circle, FancyArrowPatch

from workbench.analysis.timing.topology import Hop, Topology, cables
from workbench.core import text
from workbench.display.plots.style import BLUE, GREY, RED, Picture, figure
from workbench.operations.all_reduce import AllReduce

_MOST_CHIPS = 1024
_MOST_LABELLED = 16  # along one side
_RADIUS = 0.17  # of a chip, where neighbours are 1 apart
_LANE = 0.07  # between a cable and the arrow beside it
_ARROW: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 8, "shrinkA": 0, "shrinkB": 0}


def topology(*subjects: Topology | AllReduce) -> Picture:
    """Draw topologies side by side. An all-reduce adds arrows, thicker where a link was busier."""
    if not subjects or not all(isinstance(s, Topology | AllReduce) for s in subjects):
        raise TypeError("topology takes one or more of Ring, Torus, Mesh and all-reduce results")
    grids = [s.topology if isinstance(s, AllReduce) else s for s in subjects]
    if (chips := max(grid.chips for grid in grids)) > _MOST_CHIPS:
        raise ValueError(f"a picture holds up to {_MOST_CHIPS:,} chips, not {chips:,}")
    widest = max(grid.width for grid in grids) + 0.6
    tallest = max(grid.height for grid in grids) + 0.4
    across = min(len(grids), 2)  # more would be illegible in a narrow window
    down = -(-len(grids) // across)
    inches = min(0.8, 7 / across / widest, 6 / tallest)
    picture, panels = figure(
        f"the chips and links of {', '.join(map(_name, grids))}",
        down,
        across,
        (across * max(inches * widest, 2.8), down * (inches * tallest + 0.6)),
        squeeze=False,
    )
    for spare in panels.flat[len(grids) :]:
        spare.remove()
    for axes, subject, grid in zip(panels.flat, subjects, grids, strict=False):
        _draw_grid(axes, grid)
        if isinstance(subject, AllReduce):
            _draw_traffic(axes, subject)
    return picture


def _name(grid: Topology) -> str:
    size = f"{grid.chips}" if grid.height == 1 else f"{grid.width} x {grid.height}"
    ranks = f", {grid.ranks_per_chip} ranks a chip" if grid.ranks_per_chip > 1 else ""
    return f"{type(grid).__name__} {size}{ranks}"


def _place(grid: Topology, chip: int) -> complex:
    return complex(chip % grid.width, chip // grid.width)


def _pieces(grid: Topology, hop: Hop, aside: float = 0.0) -> list[tuple[complex, complex]]:
    """A hop as one line, or as two stubs if it leaves by one edge and returns by the other."""
    start, end = _place(grid, hop.start), _place(grid, hop.end)
    heading = hop.step * (1 if start.imag == end.imag else 1j)
    start, end = (point + aside * heading * 1j for point in (start, end))
    leave, reach = start + _RADIUS * heading, end - _RADIUS * heading
    if abs(end - start - heading) < 0.5:
        return [(leave, reach)]
    return [(leave, start + 0.55 * heading), (end - 0.55 * heading, reach)]


def _draw_grid(axes: Any, grid: Topology) -> None:
    for hop in cables(grid):
        pieces = _pieces(grid, hop)
        for start, end in pieces:
            style = "-" if len(pieces) == 1 else ":"
            axes.plot([start.real, end.real], [start.imag, end.imag], style, color=GREY, lw=1)
    for chip in range(grid.chips):
        place = _place(grid, chip)
        axes.add_patch(Circle((place.real, place.imag), _RADIUS, color=BLUE))
        if max(grid.width, grid.height) <= _MOST_LABELLED:
            axes.text(place.real, place.imag, chip, color="w", ha="center", va="center", size=8)
    axes.set(xlim=(-0.7, grid.width - 0.3), ylim=(grid.height - 0.3, -0.7), aspect="equal")
    axes.set_title(_name(grid), size=10)
    axes.set_axis_off()


def _draw_traffic(axes: Any, result: AllReduce) -> None:
    busiest = max(result.link_busy_ns.values(), default=0.0)
    for hop, busy_ns in result.link_busy_ns.items():
        if busy_ns < busiest / 20:  # hardly more than credits
            continue
        for start, end in _pieces(result.topology, hop, _LANE):
            ends = (start.real, start.imag), (end.real, end.imag)
            width = 0.4 + 1.8 * busy_ns / busiest
            axes.add_patch(FancyArrowPatch(*ends, color=RED, lw=width, **_ARROW))
    time = f"{result.algorithm}: {text.duration(result.total_ns)} modelled"
    axes.set_title(f"{_name(result.topology)}\n{time}", size=10)

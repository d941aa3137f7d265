"""An instruction's tiles, drawn as heat maps or as hex and bits."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from workbench.core.trace import ON_CHIP, Buffer, Region, Trace
from workbench.display.plots.style import BLUE, RED, SEQUENTIAL, Picture, figure

_ASSIGNED_NAME = re.compile(r"(\w+)\s*(?::[^=]+)?=(?!=)")
_BIT_ROWS = 8


class Tile(NamedTuple):
    """One operand: `values` has a row for each partition."""

    verb: str  # reads or writes
    name: str
    region: Region
    values: np.ndarray
    start: tuple[int, int] | None = None  # in place of the cursor

    @property
    def is_integer(self) -> bool:
        return self.values.dtype.kind in "iu"

    @property
    def layout(self) -> str:
        region = self.region
        cut = f", first {list(self.values.shape)} kept" if self.values.size < region.size else ""
        return f"{region.buffer.space} {region.dtype}{list(region.shape)}{cut}"

    def sample(self, cursor: Cursor, count: int) -> list[tuple[int, int]]:
        """Up to `count` places from the cursor, or from the nearest place that the tile has."""
        rows, columns = self.values.shape
        if not self.values.size:
            return []
        row, column = map(min, self.start or cursor[:2], (rows - 1, columns - 1))
        if cursor.downward:
            return [(r, column) for r in range(row, min(row + count, rows))]
        return [(row, c) for c in range(column, min(column + count, columns))]

    def spell(self, place: tuple[int, int]) -> str:
        """One value: an integer in hex, as its two's complement."""
        value = self.values[place]
        if self.is_integer:
            return f"0x{int(value) % 256**value.itemsize:0{2 * value.itemsize}x}"
        return f"{float(value):.6g}"


class Cursor(NamedTuple):
    """Where the values that are spelt out begin."""

    row: int
    column: int
    downward: bool  # for tiles of one column


def tile_names(trace: Trace, regions: Sequence[Region]) -> dict[Buffer, str]:
    """Each one's own name, else its variable, else its line. No two are the same."""
    names: dict[Buffer, str] = {}
    for buffer in sorted({region.buffer for region in regions}, key=lambda buffer: buffer.id):
        lines = (_ASSIGNED_NAME.match(trace.source_line(*line)) for line in buffer.stack)
        unnamed = f"{buffer.space} of line {buffer.line}"
        name = buffer.name or next((found[1] for found in lines if found), unnamed)
        while name in names.values():
            name = f"new {name}"
        names[buffer] = name
    return names


def draw_tiles(title: str, tiles: Sequence[Tile], cursor: Cursor, bits: bool) -> Picture:
    """A panel for each tile. `bits` draws integers as hex and bits rather than as heat maps."""
    across = 2 if len(tiles) > 1 else 1  # more would be illegible in a narrow window
    down = max(-(-len(tiles) // across), 1)
    size = (6.4, 2.2 * down + 0.3)
    picture, panels = figure(title, down, across, size, squeeze=False)
    heading = textwrap.shorten(title, int(size[0] * 13), placeholder=" ...")
    picture.suptitle(heading, fontsize=9, parse_math=False)
    for panel in panels.flat[len(tiles) :]:
        panel.set_axis_off()
    for tile, panel in zip(tiles, panels.flat, strict=False):
        panel.grid(False)
        panel.tick_params(labelsize=9)
        panel.set_title(f"{tile.verb} {tile.name[:30]}\n{tile.layout}", size=9, parse_math=False)
        if not tile.values.size:
            panel.set_axis_off()
        elif bits and tile.is_integer:
            _bits(panel, tile, cursor)
        else:
            _heat_map(panel, tile, cursor)
    return picture


def _heat_map(panel: Any, tile: Tile, cursor: Cursor) -> None:
    values = tile.values.astype(np.float64)
    unfit = np.count_nonzero(~np.isfinite(values))
    colours = colormaps[SEQUENTIAL].with_extremes(bad=RED)
    image = panel.imshow(
        np.ma.masked_invalid(values), cmap=colours, aspect="auto", interpolation="nearest"
    )
    if unfit < values.size:
        panel.figure.colorbar(image, ax=panel).ax.tick_params(labelsize=9)
    if 0 < unfit < values.size // 100:  # a large tile has more cells than the panel has pixels
        rows, columns = np.nonzero(~np.isfinite(values))
        panel.plot(columns, rows, "s", color=RED, markersize=3, scalex=False, scaley=False)
    if tile.start or cursor.row or cursor.column:
        ((row, column),) = tile.sample(cursor, 1)
        dot = {"mfc": "white", "mec": "black", "markersize": 6, "clip_on": False}
        panel.plot(column, row, "o", scalex=False, scaley=False, **dot)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    panel.set_xlabel(f"column ({unfit:,} NaN or inf, in red)" if unfit else "column", size=9)
    panel.set_ylabel("partition" if tile.region.buffer.space in ON_CHIP else "row", size=9)


def _bits(panel: Any, tile: Tile, cursor: Cursor) -> None:
    places = tile.sample(cursor, _BIT_ROWS)
    width = 8 * tile.values.itemsize
    words = np.array([tile.values[place] for place in places], np.int64)
    panel.pcolormesh(
        np.arange(width + 1) - 0.5,
        np.arange(len(places) + 1) - 0.5,
        words[:, None] >> np.arange(width) & 1,
        cmap=ListedColormap(["#E6E6E6", BLUE]),
        vmin=0,
        vmax=1,
        edgecolors="white",
        linewidth=0.5,
    )
    panel.set(xlim=(width - 0.5, -0.5), ylim=(_BIT_ROWS - 0.5, -0.5))
    panel.set_xticks([*range(0, width, 8), width - 1])
    panel.set_yticks(range(len(places)), [tile.spell(p) for p in places], family="monospace")
    panel.set_xlabel("bit (blue is 1)", size=9)
    panel.set_ylabel(f"{list(places[0])} to {list(places[-1])}", size=9)

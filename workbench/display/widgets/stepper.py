"""A widget that moves through a run, an instruction at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets
import numpy as np

from workbench.core.arguments import integer, one_of
from workbench.core.findings import Finding
from workbench.core.process.frames import brief_interrupts
from workbench.core.showable import Card
from workbench.display.cards import html
from workbench.display.instruction_cards import step_card, step_title
from workbench.display.plots.tiles import Cursor, Tile, draw_tiles, tile_names
from workbench.display.widgets.explorer import FULL_WIDTH, LABEL_IN_FULL, WRAPPING, Explorer, button
from workbench.display.widgets.saved_pictures import Bundle
from workbench.runners.run import Run
from workbench.studies.recording import Recording, Values

_BITS, _HEAT_MAP = "hex and bits", "heat map"


def step(
    kernel: Any,
    /,
    *args: Any,
    at: int | None = None,
    max_recorded_bytes: int = 32 * 2**20,
    runner: str = "emulator",
    **kwargs: Any,
) -> Stepper:
    """Step through a kernel or a built-in operation on the emulator. Arguments are as for `run`.

    It opens at instruction `at` (negative counts from the end), else where the kernel failed,
    else at the first. The kernel works on copies, so the arguments stay as they are.
    """
    if isinstance(kernel, Run):
        raise TypeError(
            "a Run keeps no values from inside the kernel, so step takes the kernel and its "
            "arguments, as wb.run does. `run.trace` lists a run's instructions"
        )
    one_of("the stepper's runner", runner, ("auto", "emulator"))
    limit = integer("max_recorded_bytes", max_recorded_bytes, 2**16)
    at = None if at is None else integer("at", at, -(2**63))
    with brief_interrupts():
        return Stepper(Recording(kernel, args, kwargs, limit), at)


def _findings_by_position(
    recording: Recording,
) -> tuple[dict[int, list[Finding]], dict[int, tuple[int, ...]]]:
    """And where "Next finding" stops: once for each, at its element if that is known."""
    trace = recording.trace
    accepted = {(f.code, f.stack) for f in recording.findings if f.accepted}
    placed = {
        position: [replace(note, accepted=(note.code, note.stack) in accepted) for note in notes]
        for position, notes in enumerate(instruction.notes for instruction in trace)
        if notes
    }
    noted = {(note.code, note.stack) for notes in placed.values() for note in notes}
    stops: dict[int, tuple[int, ...]] = {}
    for finding in recording.findings:
        if (finding.code, finding.stack) not in noted:
            position, row, column = recording.place_of(finding)
            placed.setdefault(position, []).append(finding)
            stops[position] = row, column
    shown = {finding for position in stops for finding in placed[position]}
    for position, findings in placed.items():
        if not shown.issuperset(findings):
            stops.setdefault(position, ())
            shown.update(findings)
    return placed, stops


class Stepper(Explorer):
    """`position` is the instruction shown; `read` and `written` are its tiles' values."""

    def __init__(self, recording: Recording, at: int | None) -> None:
        self._recording = recording
        self.trace = recording.trace
        self.run = recording.run  # None if the kernel failed
        self._findings, self._stops = _findings_by_position(recording)
        self._unwatched = False  # moved by code while no browser shows it, so not worth drawing
        self._jumping = False  # several controls are changing, for one redraw
        self._drawn: int | None = None
        self.writer_buttons: list[ipywidgets.Button] = []  # one for each tile that is read
        self._writers = ipywidgets.HBox(layout=WRAPPING)
        self.note = ipywidgets.HTML(layout=FULL_WIDTH)  # why a button led nowhere
        self.card = ipywidgets.HTML(layout=FULL_WIDTH)
        narrow = {"layout": {"width": "140px"}, "style": LABEL_IN_FULL}
        controls = {
            "position": ipywidgets.IntSlider(
                self._checked((-1 if recording.failure else 0) if at is None else at),
                max=len(self.trace) - 1,
                description="instruction",
                continuous_update=False,
                layout={"width": "420px", "max_width": "100%"},
            ),
            "partition": ipywidgets.BoundedIntText(max=2**31, description="partition", **narrow),
            "column": ipywidgets.BoundedIntText(max=2**31, description="column", **narrow),
            "integers": ipywidgets.Dropdown(
                options=[_BITS, _HEAT_MAP],
                description="integers as",
                style=LABEL_IN_FULL,
                layout={"width": "200px"},
            ),
            "pictures": ipywidgets.Checkbox(
                True, description="draw the tiles", indent=False, layout={"width": "auto"}
            ),
        }
        super().__init__(self._draw_step, controls)
        moves: dict[str, Callable[[], None]] = {
            "Back": partial(self._move_to, "earlier instruction", lambda _: True, backward=True),
            "Next": partial(self._move_to, "later instruction", lambda _: True),
            "Same line": partial(self._move_to, "later one on this line", self._on_this_line),
            "Next finding": partial(self._move_to, "later finding", self._stops.__contains__),
            "Next NaN or inf": self._to_non_finite,
        }
        self.buttons = {name: button(name, partial(self._attempt, m)) for name, m in moves.items()}
        self.buttons["Next finding"].disabled = not self._findings
        slider, *viewing = controls.values()
        *near, finding, non_finite = self.buttons.values()
        rows = [slider, *near], viewing, [finding, non_finite, self._writers]
        self.children = [
            *(ipywidgets.HBox(row, layout=WRAPPING) for row in rows),
            self.note,
            self.card,
            self.text,
            self._pictures,
        ]
        self._view_count = 0  # from None, which tells the browser not to count
        self.observe(self._catch_up, names="_view_count")

    @property
    def position(self) -> int:
        return self.controls["position"].value

    @position.setter
    def position(self, position: int) -> None:
        position = self._checked(position)
        self._unwatched = not self._view_count
        try:
            self.controls["position"].value = position
        finally:
            self._unwatched = False

    def values(self, position: int) -> Values:
        """The tiles that any instruction read and wrote, without moving there or drawing."""
        return self._recording.values(self._checked(position))

    @property
    def read(self) -> list[np.ndarray]:
        return self.values(self.position).read

    @property
    def written(self) -> list[np.ndarray]:
        return self.values(self.position).written

    @property
    def recorded_bytes(self) -> int:
        return self._recording.nbytes

    def _repr_mimebundle_(self, **kwargs: Any) -> Bundle:
        self._catch_up()
        return super()._repr_mimebundle_(**kwargs)

    def _redraw(self, _: Any = None) -> None:
        if not self._jumping:
            super()._redraw()

    def _catch_up(self, _: Any = None) -> None:
        if self._drawn != self.position:
            self._redraw()

    def _checked(self, position: int) -> int:
        count = len(self.trace)
        return integer("the instruction's position", position, -count, count - 1) % count

    def _on_this_line(self, position: int) -> bool:
        here, there = self.trace[self.position], self.trace[position]
        return (here.file, here.line) == (there.file, there.line)

    def _move_to(self, what: str, stops_at: Callable[[int], bool], backward: bool = False) -> None:
        here = self.position
        ahead = range(here - 1, -1, -1) if backward else range(here + 1, len(self.trace))
        there = next(filter(stops_at, ahead), None)
        element = self._stops.get(there, ()) if there and "finding" in what else ()
        self._jump(None if there is None else (there, *element), f"There is no {what}.")

    def _to_non_finite(self) -> None:
        found = self._recording.next_non_finite(self.position)
        self._jump(found, "No later instruction writes a NaN or an infinity.")

    def _to_writer(self, operand: int) -> None:
        tiles = self._tiles(self.position)
        (place,) = tiles[operand].sample(self._cursor(tiles), 1)
        found = self._recording.writer(self.position, operand, *place)
        given = tiles[operand].region.buffer.role != "local"
        why = "it is one of the kernel's inputs" if given else "it holds leftovers"
        self._jump(found, f"No instruction wrote {tiles[operand].name}{list(place)}: {why}.")

    def _jump(self, place: tuple[int, ...] | None, otherwise: str) -> None:
        if place is None:
            self.note.value = html(Card(otherwise))
            return
        self._jumping = True
        try:
            for name, value in zip(("position", "partition", "column"), place, strict=False):
                self.controls[name].value = value
        finally:
            self._jumping = False
        self._redraw()

    def _offer_writers(self, tiles: list[Tile], cursor: Cursor) -> None:
        read = [tile for tile in tiles if tile.verb == "reads"]
        for operand in range(len(self.writer_buttons), len(read)):
            go = partial(self._attempt, partial(self._to_writer, operand))
            self.writer_buttons.append(button("", go))
        offered = []
        for tile, own in zip(read, self.writer_buttons, strict=False):
            for place in tile.sample(cursor, 1):
                own.description = f"What wrote {tile.name}{list(place)}?"
                offered.append(own)
        self._writers.children = offered

    def _cursor(self, tiles: list[Tile]) -> Cursor:
        row, column = (self.controls[name].value for name in ("partition", "column"))
        return Cursor(row, column, all(tile.values.shape[1] == 1 for tile in tiles))

    def _tiles(self, position: int) -> list[Tile]:
        instruction, (read, written) = self.trace[position], self.values(position)
        names = tile_names(self.trace, instruction.regions)
        operands = (("reads", instruction.reads, read), ("writes", instruction.writes, written))
        tiles = [
            Tile(verb, names[region.buffer], region, values)
            for verb, regions, kept in operands
            for region, values in zip(regions, kept, strict=False)
        ]
        # Where the chosen element is a NaN or infinite, each operand shows the one that it is from.
        for place in tiles[len(read)].sample(self._cursor(tiles), 1) if written else ():
            if not np.isfinite(written[0][place]):
                for number, start in self._recording.unfit_sources(position, *place).items():
                    tiles[number] = tiles[number]._replace(start=start)
        return tiles

    def _draw_step(self, position: int, integers: str, pictures: bool, **_: int) -> Any:
        self.card.value = self.note.value = ""
        tiles = self._tiles(position)
        cursor = self._cursor(tiles)
        self._offer_writers(tiles, cursor)
        findings = self._findings.get(position, [])
        failure = self._recording.failure if position == len(self.trace) - 1 else None
        self.card.value = html(step_card(self.trace, position, tiles, cursor, findings, failure))
        self._drawn = None if self._unwatched else position
        if self._unwatched or not pictures:
            return ()
        title = step_title(self.trace, position, failure)
        return draw_tiles(title, tiles, cursor, integers == _BITS)

"""Controls that redraw pictures, tables and text."""

from collections.abc import Callable
from typing import Any

import ipywidgets
from markupsafe import Markup

from workbench.core.process.frames import brief_interrupts
from workbench.core.showable import badge, quiet
from workbench.display.cards import html, image, pre
from workbench.display.plots.style import Picture
from workbench.display.widgets.saved_pictures import Saveable

# Without these a wide child pushes the whole widget past the edge of a narrow window.
FULL_WIDTH = {"width": "100%", "min_width": "0", "margin": "0"}
WRAPPING = {"flex_flow": "row wrap", "max_width": "100%"}
LABEL_IN_FULL = {"description_width": "initial"}
_STILL = Markup('<div class="workbench-still tex2jax_ignore mathjax_ignore">{}</div>')


def picture_widget(png: bytes = b"") -> ipywidgets.Image:
    layout = {"max_width": "100%", "align_self": "flex-start", "margin": "0"}
    return ipywidgets.Image(value=png, format="png", layout=layout)


def button(label: str, action: Callable[[], None]) -> ipywidgets.Button:
    made = ipywidgets.Button(description=label, layout={"width": "auto"})
    made.on_click(lambda _: action())
    return made


class Explorer(Saveable):
    """Calls `draw` with the controls' values whenever one changes, and shows what it returns."""

    def __init__(
        self, draw: Callable[..., Any], controls: dict[str, ipywidgets.ValueWidget]
    ) -> None:
        self.controls = controls
        self.text = ipywidgets.HTML(layout=FULL_WIDTH)
        self.image = picture_widget()
        self._images = [self.image]  # reused, so that the page does not jump at each redraw
        self._pictures = ipywidgets.VBox(layout=FULL_WIDTH)
        self._draw = draw
        self._parts: tuple[Any, ...] = ()
        row = ipywidgets.HBox(list(controls.values()), layout=WRAPPING)
        super().__init__([row, self.text, self._pictures], layout=FULL_WIDTH)
        self._show(self._result())
        for control in controls.values():
            control.observe(self._redraw, names="value")

    def _result(self) -> Any:
        return self._draw(**{name: control.value for name, control in self.controls.items()})

    def _redraw(self, _: Any = None) -> None:
        self._attempt(lambda: self._show(self._result()))

    def _attempt(self, action: Callable[[], None]) -> None:
        """A callback has no cell for a traceback, and the old picture would pass for the new."""
        try:
            action()
        except KeyboardInterrupt:
            self._show(_Notice("Stopped before the picture was drawn. Change a control to go on."))
        except ValueError as error:
            self._show(_Notice(error))
        except Exception as error:
            self._show(_Notice(f"{type(error).__name__}: {error}"))

    def _show(self, result: Any) -> None:
        parts = result if isinstance(result, tuple) else (result,)
        pictures = [part for part in parts if isinstance(part, Picture)]
        pngs = [picture._repr_png_() for picture in pictures]
        self.text.value = Markup().join(_html(p) for p in parts if not isinstance(p, Picture))
        self._parts = parts
        self._images += [picture_widget() for _ in pictures[len(self._images) :]]
        old, shown = self._pictures.children, []
        for picture, png, plain in zip(pictures, pngs, self._images, strict=False):
            plain.value = png
            shown.append(
                picture.make_live(plain, self._update_still) if picture.make_live else plain
            )
        self._pictures.children = shown
        for widget in set(old) - set(self._images):
            widget.close()
        self._update_still()

    def _still(self) -> dict[str, str]:
        settings = [
            f"{control.description} = {getattr(control, 'label', None) or control.value!s:.200}"
            for control in self.controls.values()
            if not isinstance(control, ipywidgets.Password)
        ]
        caption = f"Run this cell in JupyterLab for its controls: {', '.join(settings) or 'none'}"
        texts = [Markup(own.value) for own in self.children if isinstance(own, ipywidgets.HTML)]
        pictures = (part for part in self._parts if isinstance(part, Picture))
        images = (
            image(bytes(shown.value), picture.description)
            for picture, shown in zip(pictures, self._images, strict=False)
        )
        plain = (part if isinstance(part, str) else repr(part) for part in self._parts)
        return {
            "text/plain": "\n".join([caption, *plain]),
            "text/html": str(_STILL.format(html([quiet(caption), *texts, *images]))),
        }


class _Notice(str):
    """Why there is no picture."""

    def _repr_html_(self) -> str:
        return html([(badge("no picture", "warning"), " ", str(self))])


def _html(result: Any) -> Markup:
    rich = result._repr_html_() if hasattr(result, "_repr_html_") else None
    if not rich:
        return pre(result if isinstance(result, str) else repr(result))
    # The classes give a DataFrame the look that it has in a cell's output.
    wrapper = Markup('<div class="jp-RenderedHTMLCommon" style="padding:0;overflow:auto">{}</div>')
    return wrapper.format(Markup(rich))


def explore(draw: Callable[..., Any], /, **controls: Any) -> Explorer:
    """Show `draw(**values)` under controls: widgets, or `interact`'s shorthands for them.

    `draw` returns a picture, anything else that a notebook can show, or a tuple of those.
    """
    with brief_interrupts():
        return Explorer(draw, {name: _control(name, given) for name, given in controls.items()})


def _control(name: str, given: Any) -> ipywidgets.ValueWidget:
    control = ipywidgets.interactive.widget_from_abbrev(given)
    if control is None:
        raise TypeError(f"{name} must be a widget, a list of choices or a value, not {given!r}")
    control.description = control.description or name.replace("_", " ")
    control.style.description_width = "initial"
    if isinstance(control, ipywidgets.Dropdown):  # as narrow as its choices, so that more fit
        control.layout.width = control.layout.width or "auto"
    control.layout.margin = control.layout.margin or "2px 14px 2px 0"
    if control.has_trait("continuous_update"):
        control.continuous_update = False
    return control

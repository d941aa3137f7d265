"""The picture of how far the latency model is from published times."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from workbench.display.plots.style import BLUE, GREY, ORANGE, RED, Picture, figure, log_axes

if TYPE_CHECKING:
    from workbench.studies.validation import Report

_ROLE_STYLES = {"open": (BLUE, "o"), "set aside": (RED, "^")}


def validation(report: Report) -> Picture:
    """Modelled against measured times, from `wb.validation.validate()`."""
    from workbench.studies.validation.report import MEDIAN_ERROR_BOUND, Report

    if not isinstance(report, Report):
        raise TypeError(f"expected wb.validation.validate()'s report, not {type(report).__name__}")
    rows, labels = report.kernels, [row.problem for row in report.kernels]
    places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
    picture, (times, errors) = figure(
        f"modelled against measured, {report.summary()[0]}",
        columns=2,
        size=(11.0, max(1.2 + 0.19 * len(places), 4.5)),
        width_ratios=(3, 2),
    )
    span = np.array([row.measured_ns for row in rows]) / 1e3
    for factor, colour in ((2, GREY), (1 + MEDIAN_ERROR_BOUND, ORANGE)):
        errors.axvspan(1 / factor, factor, color=colour, alpha=0.12, lw=0)
    times.plot(*[(span.min(), span.max())] * 2, color=GREY, lw=1)
    for role, (colour, marker) in _ROLE_STYLES.items():
        if own := [row for row in rows if row.role == role]:
            points = np.array([(row.measured_ns, row.modelled_ns) for row in own]) / 1e3
            times.plot(*points.T, marker, color=colour, label=role, alpha=0.6)
    for row, label in zip(rows, labels, strict=True):
        colour, marker = _ROLE_STYLES[row.role]
        errors.plot(1 + row.error, places[label], marker, color=colour, alpha=0.6)
    log_axes(times, "measured (us)", "modelled (us)")
    times.legend(frameon=False)
    errors.set(xscale="log", xlabel="modelled / measured", ylim=(len(places) - 0.4, -0.6))
    errors.set_xticks([0.5, 1 / 1.2, 1, 1.2, 2], ["0.5", "0.83", "1", "1.2", "2"], fontsize="small")
    errors.set_yticks(range(len(places)), list(places), fontsize="small")
    errors.minorticks_off()
    return picture

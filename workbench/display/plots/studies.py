"""Pictures of studies: a sweep, the latency model against published times, and an assessment."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from workbench.core.arguments import one_of
from workbench.display.plots import style
from workbench.display.plots.style import literal
from workbench.studies.sweep.result import Sweep

if TYPE_CHECKING:
    from workbench.studies.assessment import Assessment
    from workbench.studies.validation import Report

_MOST_SCORES = 400  # the largest of a test, which may have one for each of a million lags

_TIME_LABELS = {"modelled_us": "modelled time (us)", "measured_us": "measured time (us)"}
_DASHES = ("-", "--", ":")
_MOST_NAMED = len(style.PALETTE) * len(_DASHES)  # lines that can be told apart
_MOST_TICKS = 12


def draw_sweep(result: Sweep, x: str | None, y: str | None) -> style.Picture:
    """Column `y` against the swept name `x`. Points that cannot be best are crosses."""
    table, sound, time = result.table, result._sound, result._time
    longest = max(result.swept, key=lambda name: table[name].nunique(dropna=False))
    x = longest if x is None else one_of("x", x, result.swept)
    numbers = [name for name in table.select_dtypes("number") if name not in result.swept]
    y = time if y is None else one_of("y", y, numbers)
    others = [name for name in result.swept if name != x and table[name].nunique(dropna=False) > 1]

    picture, axes = style.figure(f"{y} of {result.kernel} against {x}")
    places, heights = _place_along(axes, table[x]), table[y]
    lines = list(table.groupby(others, sort=False, dropna=False)) if others else [((), table)]
    for number, (setting, rows) in enumerate(lines):
        order = places[rows.index].sort_values().index
        name = ", ".join(f"{n}={v}" for n, v in zip(others, setting, strict=True))
        axes.plot(
            places[order],
            heights[order].where(sound[order]),
            marker="o",
            markersize=4,
            linestyle=_DASHES[number // len(style.PALETTE) % len(_DASHES)],
            label=literal(f" {name}") if 1 < len(lines) <= _MOST_NAMED else None,
        )
    unsound = ~sound & heights.notna()
    if unsound.any():
        axes.plot(places[unsound], heights[unsound], "kx", label="wrong, or has findings")
    if y == time and len(best := result.best_by().index):
        ring = {"markersize": 11, "markerfacecolor": "none", "markeredgecolor": "black"}
        axes.plot(places[best], heights[best], "o", label="best", **ring)
        if y == "modelled_us":
            ends = table["modelled_low_us"][best], table["modelled_high_us"][best]
            axes.vlines(places[best], *ends, "black", linewidth=0.8, label="range of the best")
        if (tied := table["ties_best"]).any():
            faint = {**ring, "markersize": 9, "markeredgecolor": "grey", "markeredgewidth": 0.7}
            axes.plot(places[tied], heights[tied], "s", label="too close to tell", **faint)

    if _spans_decades(heights.dropna()):
        axes.set_yscale("log")
    elif y in _TIME_LABELS:
        axes.set_ylim(0, max(axes.get_ylim()[1], 1.1 * heights.max()) if heights.max() > 0 else 1)
    failed = int((table["error"] != "").sum())
    title = f"{result.kernel} ({failed} failed, not drawn)" if failed else result.kernel
    axes.set(title=literal(title), xlabel=literal(x), ylabel=literal(_TIME_LABELS.get(y, y)))
    if axes.get_legend_handles_labels()[0]:
        columns = 1 + len(lines) // 17
        picture.legend(loc="outside right upper", frameon=False, fontsize=9, ncols=columns)
    return picture


def _spans_decades(values: pd.Series, ratio: float = 30) -> bool:
    return len(values) > 0 and 0 < values.min() * ratio <= values.max() < np.inf


def _place_along(axes: Any, values: pd.Series) -> pd.Series:
    """Each point's place on the x axis: its value if that is a number, else its turn."""
    if values.dtype.kind not in "iuf" or values.isna().any():
        turns, names = pd.factorize(values.map(str))
        axes.set_xticks(range(len(names)), names, parse_math=False)
        return pd.Series(turns, values.index)
    if _spans_decades(values, ratio=8) and values.median() < values.mean():
        axes.set_xscale("log", base=2)
    if values.nunique() <= _MOST_TICKS:
        ticks = np.sort(values.unique())
        along = axes.xaxis.get_transform().transform(ticks.astype(float))
        has_room = np.diff(along, append=np.inf) > np.ptp(along) / 20  # as 1,000 has not by 1,024
        axes.set_xticks(
            ticks, [f"{t:,}" * bool(fits) for t, fits in zip(ticks, has_room, strict=True)]
        )
    return values


_API_STYLES = {"legacy API": (style.RED, "^"), "today's API": (style.BLUE, "o")}


def validation(report: Report) -> style.Picture:
    """Modelled against measured times, from `wb.validation.validate()`."""
    from workbench.studies.validation import MEDIAN_ERROR_BOUND, Report

    if not isinstance(report, Report):
        raise TypeError(f"expected wb.validation.validate()'s report, not {type(report).__name__}")
    rows, places = report.kernels, list(dict.fromkeys(row.source for row in report.kernels))
    picture, (times, errors) = style.figure(
        f"modelled against measured, {report.summary()[0]}",
        rows=2,
        size=(7.0, 5.0 + 0.19 * len(places)),
        height_ratios=(18, 2 + len(places)),
    )
    span = np.array([row.measured_ns for row in rows]) / 1e3
    for factor, colour in ((2, style.GREY), (1 + MEDIAN_ERROR_BOUND, style.ORANGE)):
        errors.axvspan(1 / factor, factor, color=colour, alpha=0.12, lw=0)
    times.plot(*[(span.min(), span.max())] * 2, color=style.GREY, lw=1)
    for api, (colour, marker) in _API_STYLES.items():
        if own := [row for row in rows if row.api == api]:
            points = np.array([(row.measured_ns, row.modelled_ns) for row in own]) / 1e3
            times.plot(*points.T, marker, color=colour, label=api, alpha=0.6)
            ratios, heights = points[:, 1] / points[:, 0], [places.index(row.source) for row in own]
            errors.plot(ratios, heights, marker, color=colour, alpha=0.6)
    style.log_axes(times, "measured (us)", "modelled (us)")
    times.legend(frameon=False)
    errors.set(xscale="log", xlabel="modelled / measured", ylim=(len(places) - 0.4, -0.6))
    errors.set_xticks([0.5, 1 / 1.2, 1.2, 2], ["0.5", "0.83", "1.2", "2"], fontsize="small")
    errors.set_yticks(range(len(places)), places, fontsize="small")
    errors.minorticks_off()
    return picture


def draw_assessment(report: Assessment) -> style.Picture:
    """The sample, and the scores of the test that names the cause, or else that came nearest."""
    test = (report.failures or [min(report.tests, key=lambda test: test.p_value)])[0]
    picture, (sample, scores) = style.figure(f"{report.subject}: {test.test}", 1, 2, (8.0, 2.8))
    if test.unit in ("lag", "distance", "length") and not report.ok:
        lag = 1 if test.unit == "length" else test.places[test.worst]
        sample.plot(report.uniforms[:-lag][:5000], report.uniforms[lag:][:5000], ",")
        sample.set(xlabel="a value's quantile", ylabel=f"that {lag:,} later", title="pairs")
    else:
        expected = -ndtri(1 / len(report.uniforms)) * np.linspace(-1, 1, 81)
        sample.plot(expected, ndtri(np.quantile(report.uniforms, ndtr(expected))), ".")
        sample.plot(expected, expected)
        sample.set(xlabel="expected normal score", ylabel="the sample's", title="quantiles")
    shown = np.sort(np.argsort(np.abs(test.scores))[-_MOST_SCORES:])
    scores.vlines(shown, 0, test.scores[shown], linewidth=max(1, 12 - len(shown) / 4))
    limit = test.limit(report.threshold)
    scores.axhspan(-limit, limit, color=style.PALETTE[2], alpha=0.2)
    scores.set(ylabel="standard errors, sound in the band", title=test.test)
    scores.set_xticks([test.worst], [test.where])
    return picture

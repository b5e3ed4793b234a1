"""Plot the range and the error of each tensor, in the order of the graph.

Where tensors outnumber the columns, a column shows the extremes of those in it, so that one bad
tensor among thousands stays visible.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from precfix.output.report.html import figure as ink
from precfix.results import TensorProfile
from precfix.targets.formats import FP16, Format

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Values = NDArray[Any]
_COLUMNS = 400
# Exponents of ten. Values beyond these are drawn at the edge, or they would flatten the rest.
_LOWEST, _HIGHEST, _LOWEST_ERROR = -14.0, 14.0, -6.0


def range_chart(tensors: Sequence[TensorProfile], target: Format, headroom: float) -> Markup:
    """Plot each tensor's range against the format's limits, before and after the repair."""
    peaks, finest = _logs([t.peak for t in tensors]), _logs([t.finest for t in tensors])
    finest = np.where(np.isnan(finest), peaks, finest)
    shift = np.array([t.exponent for t in tensors]) * math.log10(2)
    in_fp32 = np.array([t.stored_as == "fp32" for t in tensors]) & (target.name != "fp32")
    everything = np.concatenate([peaks, finest, peaks - shift, finest - shift])
    usual = np.log10([FP16.smallest, FP16.largest])
    shown = np.clip(np.concatenate([everything, usual]), _LOWEST, _HIGHEST)
    low, high = float(np.nanmin(shown)) - 0.6, float(np.nanmax(shown)) + 0.9

    def draw(figure: Figure) -> None:
        panels = (
            (f"Before: plain {target.label}", 0.0, np.zeros_like(in_fp32)),
            ("After: as the repaired model stores them", shift, in_fp32),
        )
        for index, (title, lowered, kept) in enumerate(panels):
            axes = ink.panel(figure, 20 + 160 * index, 132)
            axes.set_title(title)
            ink.y_axis(axes, low, high, ink.decades(low, high), "magnitude")
            _x_axis(axes, len(tensors), labelled=index == 1)
            _bars(axes, finest - lowered, peaks - lowered, kept, target, headroom)
            _limits(axes, target, headroom)

    return ink.svg("ranges", 348, draw)


def error_chart(tensors: Sequence[TensorProfile], tolerance: float, onset: int | None) -> Markup:
    """Plot each tensor's error.

    `onset` is the position at which plain conversion first exceeds the tolerance.
    """
    low = min(_LOWEST_ERROR, math.log10(tolerance) - 1)
    starts, edges = _columns(len(tensors))

    def draw(figure: Figure) -> None:
        axes = ink.panel(figure, 16, 150)
        ink.y_axis(axes, low - 0.15, 0.3, ink.decades(low, 0), "relative error")
        _x_axis(axes, len(tensors), labelled=True)
        for errors, colour, width in (
            ([t.error_before for t in tensors], ink.RED, 1.8),
            ([t.error_after for t in tensors], ink.BLUE, 1.1),
        ):
            worst = np.fmax.reduceat(np.fmax(_logs(errors), low), starts)
            line = np.append(worst, worst[-1])
            axes.plot(edges, line, drawstyle="steps-post", color=colour, linewidth=width)
        ink.limit(axes, tolerance, f"tolerance {tolerance:g}", ink.INK)
        if onset is not None:
            axes.axvline(onset + 1, color=ink.GREY, linewidth=0.7)
            side = "left" if onset < len(tensors) / 2 else "right"
            axes.text(onset + 1, 0.42, f"first over the tolerance: {onset + 1}", ha=side)

    return ink.svg("errors", 202, draw)


def _logs(values: Sequence[float]) -> Values:
    """Return the base-10 logarithms, with NaN for zero so that it is not drawn."""
    array = np.clip(np.array(values, np.float64), 0, 1e300)
    return np.asarray(np.log10(np.where(array > 0, array, np.nan)))


def _columns(count: int) -> tuple[Values, Values]:
    """Return the index of each column's first tensor, and the columns' edges on the axis."""
    bounds = np.linspace(0, count, min(count, _COLUMNS) + 1).round().astype(int)
    return bounds[:-1], bounds + 0.5


def _x_axis(axes: Axes, count: int, *, labelled: bool) -> None:
    axes.set_xlim(0.5, count + 0.5)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    if labelled:
        axes.set_xlabel("tensors, in the order in which they are computed")
    else:
        axes.set_xticks([])


def _bars(
    axes: Axes, finest: Values, peaks: Values, in_fp32: Values, target: Format, headroom: float
) -> None:
    (starts, edges), (low, high) = _columns(len(peaks)), axes.get_ylim()
    largest = math.log10(target.largest)
    over, crowded = peaks > largest, peaks > largest - math.log10(headroom)
    gaps = np.diff(edges) * (0.12 if len(starts) < _COLUMNS / 3 else 0)
    for chosen, colour, marked in (
        (~in_fp32 & ~crowded, ink.BLUE, False),
        (in_fp32, ink.PURPLE, False),
        (~in_fp32 & crowded & ~over, ink.AMBER, False),
        (~in_fp32 & over, ink.RED, True),
    ):
        top = np.fmax.reduceat(np.where(chosen, peaks, np.nan), starts)
        bottom = np.fmin.reduceat(np.where(chosen, finest, np.nan), starts)
        if not (filled := ~np.isnan(top)).any():
            continue
        # A bar has some height even where all of a tensor's values are equal.
        top = np.clip(top[filled], low + 0.3, high - 0.4)
        bottom = np.clip(bottom[filled], low, top - 0.15)
        left, right = (edges[:-1] + gaps)[filled], (edges[1:] - gaps)[filled]
        corners = np.stack([left, bottom, left, top, right, top, right, bottom, left, bottom], 1)
        _fill(axes, corners.reshape(-1, 5, 2), colour)
        if marked and not gaps.any():  # thin bars are easy to miss
            axes.plot((left + right) / 2, top, "o", color=colour, markersize=3)


def _fill(axes: Axes, outlines: Values, colour: str) -> None:
    """Draw all bars as one path, which is much smaller and faster than a path for each."""
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    path = Path.make_compound_path_from_polys(outlines)
    axes.add_artist(PathPatch(path, facecolor=colour, linewidth=0, snap=False))


def _limits(axes: Axes, target: Format, headroom: float) -> None:
    ink.limit(axes, target.largest, f"{target.label} overflows", ink.RED, "bottom")
    if headroom > 1:
        ink.limit(axes, target.largest / headroom, f"headroom {headroom:g}", ink.AMBER, "top")
    ink.limit(axes, target.smallest_normal, "subnormal", ink.GREY)
    ink.limit(axes, target.smallest, "rounds to zero", ink.GREY)

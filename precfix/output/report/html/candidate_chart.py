"""Plot each candidate's error against its time. Latencies and estimates never share an axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from markupsafe import Markup

from precfix.output.report.html import figure as ink
from precfix.results import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Numbered = list[tuple[int, Trial]]
_LOWEST, _HIGHEST = -7.0, 3.0  # exponents of ten
_GAP = 24.0
_MOST_LABELS = 30
_LABEL_SIZE = 0.05, 0.07  # as shares of the panel


def candidate_chart(trials: Sequence[Trial], tolerance: float) -> Markup:
    numbered = list(enumerate(trials, 1))
    timed = [entry for entry in numbered if entry[1].latency]
    untimed = [entry for entry in numbered if not entry[1].latency]
    groups = [group for group in (timed, untimed) if group]
    errors = [error for error in map(_error, trials) if 0 < error < math.inf]
    levels = [_level(error, _LOWEST, _HIGHEST) for error in (*errors, tolerance)]
    low, high = math.floor(min(levels) - 0.3), math.ceil(max(levels) + 0.3)
    step = (high - low) / 6
    ticks = ink.decades(low, high)
    # Errors that a logarithm cannot show get a row each, below and above the rest.
    if any(trial.accuracy.error == 0 for trial in trials):
        ticks[low - step] = "0"
    if not all(math.isfinite(_error(trial)) for trial in trials):
        ticks[high + step] = "no value"
    bottom, top = min(low, *ticks) - step / 2, max(high, *ticks) + step / 2

    def height(error: float) -> float:
        if not math.isfinite(error):
            return high + step
        return _level(error, low, high) if error else low - step

    def draw(figure: Figure) -> None:
        width = (ink.WIDTH - ink.LEFT - ink.RIGHT + _GAP) / len(groups)
        for index, group in enumerate(groups):
            left = ink.LEFT + index * width
            axes = ink.panel(figure, 20, 180, left, left + width - _GAP)
            ink.y_axis(
                axes, bottom, top, {} if index else ticks, "" if index else "relative L2 error"
            )
            last = group is groups[-1]
            axes.axhspan(bottom, height(tolerance), color=ink.BLUE, alpha=0.06, linewidth=0)
            ink.limit(axes, tolerance, f"tolerance {tolerance:g}" if last else "", ink.INK)
            if group is timed:
                axes.set_title("Timed on the engine")
                axes.set_xlabel("median latency in ms, with its interquartile range")
            else:
                emulated = all(trial.backend == "emulator" for _, trial in group)
                axes.set_title("Emulated" if emulated else "Not timed")
                axes.set_xlabel("estimated cost, relative to plain conversion")
            _points(axes, group, [height(_error(trial)) for _, trial in group])

    return ink.svg("candidates", 238, draw)


def _error(trial: Trial) -> float:
    return math.inf if trial.accuracy.error is None else trial.accuracy.error


def _colour(trial: Trial) -> str:
    if not trial.accuracy.passed:
        return ink.RED
    return ink.BLUE if trial.accuracy.holds or trial.chosen else ink.AMBER


def _level(error: float, low: float, high: float) -> float:
    return min(max(math.log10(error), low), high)


def _points(axes: Axes, group: Numbered, heights: list[float]) -> None:
    trials = [trial for _, trial in group]
    costs = [t.latency.median_ms if t.latency else t.estimated_cost for t in trials]
    spreads = [t.latency.spread_ms / 2 if t.latency else 0.0 for t in trials]
    lefts = [cost - spread for cost, spread in zip(costs, spreads, strict=True)]
    rights = [cost + spread for cost, spread in zip(costs, spreads, strict=True)]
    margin = max(max(rights) - min(lefts), max(rights) / 2, 1e-6) * 0.15
    axes.set_xlim(max(0, min(lefts) - margin), max(rights) + margin)
    axes.locator_params(axis="x", nbins=6)
    if any(spreads):
        axes.hlines(heights, lefts, rights, color=ink.GREY, linewidth=0.8)
    for marker, colour in (("X", ink.RED), ("s", ink.AMBER), ("o", ink.BLUE)):
        kept = [i for i, trial in enumerate(trials) if _colour(trial) == colour]
        points = [costs[i] for i in kept], [heights[i] for i in kept]
        axes.plot(*points, marker, color=colour, markersize=7, markeredgecolor="white")
    for trial, cost, height in zip(trials, costs, heights, strict=True):
        if trial.chosen:
            axes.plot(cost, height, "o", color=ink.INK, fillstyle="none", ms=14, gid="chosen")
    _labels(axes, group, list(zip(costs, heights, strict=True)))


def _labels(axes: Axes, group: Numbered, points: list[tuple[float, float]]) -> None:
    """Label the points.

    Each point is labelled with its row number in the table, unless an earlier label is in the way.
    """
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    across, up = (right - left) * _LABEL_SIZE[0], (top - bottom) * _LABEL_SIZE[1]
    taken: list[tuple[float, float]] = []
    entries = sorted(zip(group, points, strict=True), key=lambda entry: not entry[0][1].chosen)
    for (number, trial), (x, y) in entries:
        free = all(abs(x - other) > across or abs(y - level) > up for other, level in taken)
        if free and len(taken) < _MOST_LABELS:
            taken.append((x, y))
            text, offset = (
                (f"{number}: chosen", (-12, -19)) if trial.chosen else (f"{number}", (5, 3))
            )
            axes.annotate(text, (x, y), offset, textcoords="offset points")

"""Draw with matplotlib, and return SVG to put in a page.

Logarithmic axes are drawn as linear axes of exponents, because matplotlib's own take longer to lay
out than the rest of the report takes to write. No name from a model is ever drawn.
"""

from __future__ import annotations

import io
import logging
import math
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Readers with red-green colour blindness can tell these colours apart.
BLUE, RED, AMBER, PURPLE = "#2a6fb0", "#c8372d", "#d9930d", "#7b52ab"
INK, GREY = "#1c2530", "#66717e"

# In points. Every chart has the same margins, so that positions in the graph line up.
WIDTH, LEFT, RIGHT = 760.0, 52.0, 112.0
_POINTS_AN_INCH = 72
_MOST_TICKS = 7
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.size": 9,
    "text.color": INK,
    "text.parse_math": False,
    "axes.edgecolor": GREY,
    "axes.labelcolor": GREY,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "axes.formatter.useoffset": False,
    "xtick.color": GREY,
    "ytick.color": GREY,
}
_drawing = threading.Lock()  # matplotlib's settings belong to the whole process

# Without a handler, Python prints matplotlib's remarks about its font cache.
logging.getLogger("matplotlib").addHandler(logging.NullHandler())


def svg(name: str, height: float, draw: Callable[[Figure], None]) -> Markup:
    """Draw a chart as SVG.

    The user's own matplotlib settings have no effect on the result, and are left as they are.
    """
    import matplotlib
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    text = io.StringIO()
    with _drawing, matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE | {"svg.hashsalt": name})
        figure = Figure((WIDTH / _POINTS_AN_INCH, height / _POINTS_AN_INCH))
        draw(figure)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        FigureCanvasSVG(figure).print_svg(text, metadata=metadata)  # type: ignore[no-untyped-call]
    drawn = text.getvalue()
    # Each chart numbers its groups from 1, and a page's ids must be unique.
    return Markup(drawn[drawn.index("<svg") :].replace('<g id="', f'<g id="{name}-'))


def panel(
    figure: Figure, top: float, height: float, left: float = LEFT, right: float = WIDTH - RIGHT
) -> Axes:
    """Add a panel. Positions are in points from the top left corner."""
    total = figure.get_figheight() * _POINTS_AN_INCH
    box = left / WIDTH, 1 - (top + height) / total, (right - left) / WIDTH, height / total
    return figure.add_axes(box)


def decades(low: float, high: float) -> dict[float, str]:
    """Return tick labels for powers of ten, keyed by their exponents."""
    step = max(1, math.ceil((high - low) / _MOST_TICKS))
    exponents = range(math.ceil(low / step) * step, math.floor(high) + 1, step)
    return {exponent: f"1e{exponent}" if exponent else "1" for exponent in exponents}


def y_axis(axes: Axes, low: float, high: float, ticks: dict[float, str], label: str) -> None:
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_ylim(low, high)
    axes.set_ylabel(label)
    axes.yaxis.set_label_coords(-42 / (axes.get_position().width * WIDTH), 0.5)


def limit(axes: Axes, value: float, label: str, colour: str, align: str = "center") -> None:
    """Draw a horizontal line with a label in the right margin, unless it is off the chart."""
    level, (low, high) = math.log10(value), axes.get_ylim()
    if low <= level <= high:
        axes.axhline(level, color=colour, linewidth=0.8, linestyle=(0, (4, 2)))
        axes.text(1.008, level, label, color=colour, va=align, transform=axes.get_yaxis_transform())

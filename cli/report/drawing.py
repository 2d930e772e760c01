"""Plots drawn with matplotlib. No line or bar relies on its colour alone."""

import io
import math
import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from ..terminal import plain
from .document import BarPlot, Line, LinePlot, Plot

# Both palettes stay distinct under colour blindness: Okabe and Ito's for cards, and Paul Tol's for the parts of a bar.
CARD_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
PART_COLOURS = ("#332288", "#88CCEE", "#CC6677", "#DDCC77", "#117733", "#AA4499")
_MARKERS = "os^DvPX<>"
_INK, _FAINT, _GREY = "#1f2933", "#e6e9ed", "#d5d9de"
_WIDTH, _HEIGHT = 5.0, 3.3  # inches, without the legend
_LEAST_SPAN = 5  # on either side of zero, so that noise does not fill a plot
_LEGEND_LINE = 0.19
_ROOM = 290  # points across a plot, clear of its axis and margins
_LEGEND_KEY = 36  # points that an entry takes besides its label
_STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "text.color": _INK,
    "text.parse_math": False,  # a name may hold dollar signs
    "axes.edgecolor": "#9aa5b1",
    "axes.labelcolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "grid.color": _FAINT,
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "roofcast",  # the same chart gives the same file
}


def draw(plots: Sequence[Plot], file_format: str, title: str = "") -> bytes:
    """The plots, two to a row, as `png` or `svg`."""
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        _lay_out(plots, title).savefig(buffer, format=file_format, dpi=130, metadata={"Date": None})
    return buffer.getvalue()


def _lay_out(plots: Sequence[Plot], title: str) -> Figure:
    columns = min(2, len(plots))
    rows = math.ceil(len(plots) / columns)
    size = columns * _WIDTH, rows * max(map(_height, plots)) + (0.3 if title else 0)
    figure = Figure(figsize=size, layout=ConstrainedLayoutEngine(hspace=0.06, wspace=0.04))
    if title:
        figure.suptitle(_fitted(title, columns * _ROOM, 12), x=0.01, ha="left", fontsize=12)
    for place, plot in enumerate(plots, start=1):
        axes = figure.add_subplot(rows, columns, place)
        entries = _draw_lines(axes, plot) if isinstance(plot, LinePlot) else _draw_bars(axes, plot)
        axes.set_title(_fitted(plot.title, _ROOM, 11.5), pad=8)
        axes.set_xlabel(plot.x_label)
        below_the_label = axes.transAxes + ScaledTranslation(0, -0.5, figure.dpi_scale_trans)
        axes.legend(
            [handle for handle, _ in entries],
            [_fitted(label, _ROOM - _LEGEND_KEY) for _, label in entries],
            ncols=_legend_columns(plot),
            loc="upper left",
            bbox_to_anchor=(0, 0),
            bbox_transform=below_the_label,
            borderaxespad=0,
            borderpad=0,
            columnspacing=1.2,
        )
    return figure


def _legend_labels(plot: Plot) -> list[str]:
    if isinstance(plot, LinePlot):
        return [line.label for line in plot.lines if line.label]
    return [part for part in (*plot.parts, plot.remainder) if any(bar.parts.get(part) for bar in plot.bars)]


def _legend_columns(plot: Plot) -> int:
    widest = max((_width(_fitted(label, _ROOM)) for label in _legend_labels(plot)), default=0)
    return min(3, max(1, int(_ROOM / (widest + _LEGEND_KEY))))


def _height(plot: Plot) -> float:
    body = _HEIGHT if isinstance(plot, LinePlot) else 0.95 + 0.5 * len(plot.bars)
    return body + _LEGEND_LINE * math.ceil(len(_legend_labels(plot)) / _legend_columns(plot))


def _draw_lines(axes: Axes, plot: LinePlot) -> list[tuple[Artist, str]]:
    handles = [_draw_line(axes, line) for line in plot.lines]
    scaled: list[tuple[Axis, tuple[float, float], bool]] = []
    if plot.log_x:
        axes.set_xscale("log", base=2 if plot.binary_x else 10)
        scaled.append((axes.xaxis, axes.get_xlim(), plot.binary_x))
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=plot.about_zero))
    if plot.log_y:
        axes.set_yscale("log")
        scaled.append((axes.yaxis, axes.get_ylim(), False))
    elif plot.about_zero:
        axes.set_ylim(min(axes.get_ylim()[0], -_LEAST_SPAN), max(axes.get_ylim()[1], _LEAST_SPAN))
    else:
        axes.set_ylim(bottom=0, top=1.03 * axes.get_ylim()[1])
    for axis, (low, high), binary in scaled:
        axis.set_major_locator(FixedLocator(_log_ticks(low, high, binary)))
        axis.set_minor_locator(NullLocator())
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(_number))
    axes.set_ylabel(plot.y_label)
    axes.grid()
    return [(handle, line.label) for handle, line in zip(handles, plot.lines, strict=True) if line.label]


def _draw_line(axes: Axes, line: Line) -> Artist:
    colour = _INK if line.colour is None else CARD_COLOURS[line.colour % len(CARD_COLOURS)]
    (handle,) = axes.plot(
        [x for x, _ in line.points],
        [y for _, y in line.points],
        color=colour,
        linestyle=line.stroke,
        drawstyle="steps-post" if line.stepped else "default",
        linewidth=1.0 if line.stroke == "dashed" else 1.9,
        marker="" if line.marker is None else _MARKERS[line.marker % len(_MARKERS)],
        markersize=6.5 if line.stroke == "none" else 4.5,
        markerfacecolor="white" if line.hollow else colour,
    )
    if line.last_label:
        axes.annotate(
            _fitted(line.last_label, _ROOM / 2),
            line.points[-1],
            (6, 0),
            textcoords="offset points",
            va="center",
            fontsize=8,
        )
    return handle


def _draw_bars(axes: Axes, plot: BarPlot) -> list[tuple[Artist, str]]:
    """Draws the bars and returns their legend. Each name goes above its bar, which leaves the bars the whole width."""
    colours = {**dict(zip(plot.parts, PART_COLOURS, strict=False)), plot.remainder: _GREY}
    for place, bar in enumerate(plot.bars):
        start = 0.0
        for part, colour in colours.items():
            if size := bar.parts.get(part):
                axes.barh(place, size, left=start, height=0.42, color=colour, edgecolor="white", linewidth=0.7)
                start += size
        axes.annotate(
            f"{_fitted(bar.label, _ROOM - _width(bar.text))}: {bar.text}",
            (0, place - 0.21),
            (3, 3),
            textcoords="offset points",
            fontsize=8.5,
        )
    axes.set_ylim(len(plot.bars) - 0.6, -0.7)
    axes.set_yticks([])
    axes.xaxis.set_major_formatter(FuncFormatter(_number))
    return [(Patch(color=colours[part]), part) for part in _legend_labels(plot)]


def _log_ticks(low: float, high: float, binary: bool) -> list[float]:
    """About seven ticks for a logarithmic axis, at round values."""
    if binary:
        first, last = math.ceil(math.log2(low)), math.floor(math.log2(high))
        stride = max(1, math.ceil((last - first) / 6))
        return [2.0**power for power in range(first, last + 1) if power % stride == 0]
    decades = math.log10(high / low)
    leads = (1,) if decades > 3 else (1, 3) if decades > 2 else (1, 2, 5) if decades > 0.7 else range(1, 10)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    return [tick for power in powers for lead in leads if low <= (tick := lead * 10.0**power) <= high] or [low, high]


def _number(value: float, _position: object) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _width(text: str, size: float = 8.5) -> float:
    return text_to_path.get_text_width_height_descent(text, FontProperties(size=size), ismath=False)[0]


def _fitted(text: str, points: float, size: float = 8.5) -> str:
    """The text on one line, cut in the middle if too wide, since names often differ only at their ends."""
    text = plain(" ".join(text.split())).plain
    cuts = (f"{text[:kept]}…{text[-kept:]}" for kept in range(min(len(text) // 2, 50), 0, -1))
    return next((cut for cut in chain([text], cuts) if _width(cut, size) <= points), "…")

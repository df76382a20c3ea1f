"""Plot a chart with matplotlib, for the page or as a file for a paper."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from itertools import groupby
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from megatron_lite.monitoring.report.charts import Chart, Line
from megatron_lite.monitoring.report.markup import Markup

SIZE_INCHES = (4.4, 2.9)
MOST_DOTS = 15
MOST_LEGEND_ENTRIES = 8  # inside a chart
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_STYLE = {
    "text.parse_math": False,  # a $ in a run's name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "megatron-lite",  # the same runs give the same file
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "0.45",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def inline_svg(chart: Chart) -> Markup:
    """With a tooltip on each line and event. The curves' legend is the page's."""
    with _plot(chart) as (figure, axes, tips):
        figure.subplots_adjust(left=0.12, right=0.96, bottom=0.15, top=0.96)
        if not chart.is_curves and 0 < len(entries := _legend_entries(chart, tips)) <= MOST_LEGEND_ENTRIES:
            axes.legend(entries.values(), entries.keys())
        tips = tips | _draw_marks(axes, chart)
        for index, artist in enumerate(tips):
            artist.set_gid(f"tip-{index}")
        figure.savefig(text := io.StringIO(), format="svg", metadata=_NO_METADATA)
    titles = [escape(title) for title in tips.values()]
    svg = text.getvalue().partition("<svg ")[2]
    svg = re.sub(r'<path d="[^"]*"', lambda path: re.sub(r"(\.\d)\d+|\n", r"\1", path[0]), svg)  # a third of the size
    svg = re.sub(r'<g id="tip-(\d+)">', lambda tip: f'<g class="tip"><title>{titles[int(tip[1])]}</title>', svg)
    return Markup(f'<svg role="img" aria-label="{escape(chart.title)}" {svg}')


def save_figure(chart: Chart, path: Path, file_format: str) -> None:
    with _plot(chart) as (figure, axes, labels):
        axes.set_ylabel(_printable(chart.title))
        entries = _legend_entries(chart, labels)
        axes.legend(
            entries.values(), entries.keys(), loc="center left", bbox_to_anchor=(1, 0.5), ncols=1 + len(entries) // 15
        )
        figure.savefig(path, format=file_format, bbox_inches="tight", dpi=200)


@contextmanager
def _plot(chart: Chart) -> Iterator[tuple[Figure, Axes, dict[Artist, str]]]:
    """Yields each line's artist with its label."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG's viewer uses its own fonts
        figure = Figure(figsize=SIZE_INCHES)
        axes = figure.add_subplot()
        labels = {_draw_line(axes, line, len(chart.lines)): line.label for line in chart.lines}
        _set_x_axis(axes, chart)
        _set_y_axis(axes, chart)
        yield figure, axes, labels


def _draw_line(axes: Axes, line: Line, lines: int) -> Artist:
    colour, dashes = line.style
    has_dots = line.kind != "fit" and (line.kind != "curve" or len(line.x) <= MOST_DOTS or line.is_branch)
    (artist,) = axes.plot(
        line.x,
        line.y,
        color=colour,
        linestyle="none" if line.kind == "points" else (0, dashes) if dashes else "solid",
        marker="o" if has_dots else "none",
        markersize=2 if line.kind == "curve" and not line.is_branch else 4,
        markevery=[0] if line.is_branch and len(line.x) > MOST_DOTS else None,
    )
    if (line.low < line.high).any():
        if line.kind == "points":
            axes.vlines(line.x, line.low, line.high, color=colour)
        else:
            axes.fill_between(line.x, line.low, line.high, color=colour, alpha=0.2 if lines <= 8 else 0.1, linewidth=0)
    return artist


def _set_x_axis(axes: Axes, chart: Chart) -> None:
    axes.set_xlabel(_printable(chart.x_label))
    if chart.log_x:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    if chart.x_ticks:
        longest = 80 // len(chart.x_ticks)
        axes.set_xticks(list(chart.x_ticks), [_printable(text, longest) for text in chart.x_ticks.values()])
        return
    low, high = axes.get_xlim()
    if not chart.log_x:
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5], integer=chart.x_label == "step"))
    elif high < 200 * low:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(_short))


def _set_y_axis(axes: Axes, chart: Chart) -> None:
    low, high = min(line.low.min() for line in chart.lines), max(line.high.max() for line in chart.lines)
    if chart.is_curves and re.search(r"loss(_ppl)?$|bits_per_byte$", chart.name):
        # The first fall of a loss would flatten the rest, where the runs differ.
        settled = [line.high[line.x >= 0.1 * line.x[-1]].max() for line in chart.lines]
        high = max(settled) if max(settled) > low and max(len(line.x) for line in chart.lines) > 4 else high
    if chart.name.startswith(("train/learning_rate", "runtime/")) and high > 0:
        axes.set_ylim(0, 1.05 * high)
    elif chart.log_y or 0 < low < high / 100:  # as would one spike
        if high < 10 * low:  # at least a decade, or noise would look like a trend
            low, high = (low * high / 10) ** 0.5, (low * high * 10) ** 0.5
        axes.set_yscale("log")
        if high < 100 * low:
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.set_ylim(low / 1.2, high * 1.2)
        axes.yaxis.set_minor_locator(NullLocator())
    elif low < high:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    axes.yaxis.set_major_formatter(FuncFormatter(_short))


def _draw_marks(axes: Axes, chart: Chart) -> dict[Artist, str]:
    """Events that would cover each other share one triangle."""
    width = np.ptp(axes.get_xlim()) / 80
    tips: dict[Artist, str] = {}
    for _, near in groupby(chart.marks, key=lambda mark: mark.x // width):
        marks = list(near)
        (artist,) = axes.plot(
            marks[0].x, 1, "v", color=marks[0].colour, markersize=5, transform=axes.get_xaxis_transform(), clip_on=False
        )
        tips[artist] = "\n".join([mark.text for mark in marks[:8]] + [f"and {len(marks) - 8} more"] * (len(marks) > 8))
    return tips


def _legend_entries(chart: Chart, labels: dict[Artist, str]) -> dict[str, Artist]:
    pairs = zip(labels, chart.lines, strict=True)
    return {_printable(line.label): artist for artist, line in pairs if line.label and line.kind != "fit"}


def _printable(text: str, longest: int = 80) -> str:
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= longest else f"{text[: max(1, longest // 2)]}…{text[-max(1, longest // 2) :]}"


def _short(value: float, position: int | None = None) -> str:
    for suffix, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e15:
            return f"{value / size:.5g}{suffix}"
    return re.sub(r"e\+?(-?)0?", r"e\1", f"{value:.5g}")

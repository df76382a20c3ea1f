"""The coordinate check's page: its verdict, and each activation against the width."""

from pathlib import Path

import numpy as np

from megatron_lite.monitoring.report.charts import Chart, Line
from megatron_lite.monitoring.report.markup import table, tag
from megatron_lite.monitoring.report.page import figures, whole_page
from megatron_lite.monitoring.report.styles import COLOURS, Style
from megatron_lite.monitoring.report.writing import write_text
from megatron_lite.verification.coordinates.verdict import Verdict


def write_page(path: Path, verdict: Verdict) -> None:
    headings, *rows = verdict.table()
    parts = [tag("p", verdict.conclusion()), table(headings, rows), tag("p", verdict.criterion(), class_="note")]
    for kind, title in (("change", "RMS of the change since the start"), ("size", "RMS of the activation")):
        charts = [_chart(each.name, verdict.widths, getattr(each, kind), each.fault) for each in verdict.findings]
        parts += [tag("h2", title), figures([chart for chart in charts if chart.lines])]
    write_text(path, whole_page("Coordinate check", *parts))


def _chart(name: str, widths: np.ndarray, values: np.ndarray, fault: str | None) -> Chart:
    """values: [widths, steps + 1]. Under muP each step's line is flat."""
    lines = []
    for step, by_width in enumerate(values.T):
        if (drawn := np.isfinite(by_width) & (by_width > 0)).any():
            y = by_width[drawn]
            lines.append(Line(f"step {step}", Style(COLOURS[step]), widths[drawn], y, y, y, "joined points"))
    ticks = {float(width): str(width) for width in widths}
    return Chart(name, name, "hidden_size", lines, log_x=True, log_y=True, x_ticks=ticks, caption=fault or "")

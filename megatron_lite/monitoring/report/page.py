"""The report's sections."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

from megatron_lite.monitoring.record_format import Energy, Event
from megatron_lite.monitoring.report.chart import Curve, Mark, chart
from megatron_lite.monitoring.report.logs import Run, Series
from megatron_lite.monitoring.report.markup import Markup, table, tag
from megatron_lite.utils.units import format_duration

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f5fc4", "#7a7a7a")
CHARTS = (  # metric, title, whether the axis begins at 0
    ("train/lm_loss", "Training loss", False),
    ("validation/lm_loss", "Validation loss", False),
    ("train/learning_rate", "Learning rate", True),
    ("train/grad_norm", "Gradient norm", False),
    ("runtime/tokens_per_sec", "Tokens per second", True),
    ("runtime/peak_memory_bytes", "Peak memory, bytes", True),
)
MOST_EVENTS = 500
NONE = "\N{EN DASH}"

_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render_page(runs: list[Run]) -> str:
    title = ", ".join(run.name for run in runs) if len(runs) <= 4 else f"{len(runs)} runs"
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = tag("head", Markup(_HEAD), tag("title", title), tag("style", style))
    sections = [_overview(runs), _charts(runs), *_differences(runs), *map(_details, runs, _labels(runs))]
    return f"<!doctype html>\n{tag('html', head, tag('body', tag('h1', title), *sections), lang='en')}\n"


def _colour(index: int) -> str:
    return COLOURS[index] if index < len(COLOURS) else f"hsl({index * 137 % 360} 55% 45%)"


def _labels(runs: list[Run]) -> list[Markup]:
    swatches = (tag("i", style=f"background: {_colour(index)}") for index in range(len(runs)))
    return [tag("span", swatch, run.name) for swatch, run in zip(swatches, runs, strict=True)]


def _overview(runs: list[Run]) -> Markup:
    def row(run: Run, label: Markup) -> list[str]:
        losses = [_last(run.metrics.get(f"{split}/lm_loss")) for split in ("train", "validation")]
        if (record := run.record) is None:
            return [label, NONE, NONE, NONE, *losses, NONE, NONE, NONE, NONE]
        progress = [record.status, f"{record.step:,} of {record.total_steps:,}", f"{record.parameters:,}"]
        costs = [format_duration(record.duration_seconds), str(record.resume_count), *_energy(record.energy)]
        return [label, *progress, *losses, *costs]

    headings = ["Run", "Status", "Step", "Parameters", "Loss", "Validation", "Time", "Resumes", "Energy", "CO₂"]
    return table(headings, map(row, runs, _labels(runs)))


def _last(series: Series | None) -> str:
    return f"{series[max(series)]:.4f}" if series else NONE


def _energy(energy: Energy | None) -> list[str]:
    if energy is None:
        return ["not tracked", NONE]
    estimated = f" ({energy.estimated_kwh / energy.kwh:.0%} estimated)" if energy.kwh else ""
    kwh = f"{energy.kwh:,.1f} kWh" if energy.kwh >= 1 else f"{1000 * energy.kwh:.3g} Wh"
    co2 = f"{energy.co2_kg:,.1f} kg" if energy.co2_kg >= 1 else f"{1000 * energy.co2_kg:.3g} g"
    return [kwh + estimated, f"about {co2}"]


def _charts(runs: list[Run]) -> Markup:
    last_step = max((max(series) for run in runs for series in run.metrics.values()), default=0)
    marks = [
        Mark(event.step, f"{run.name}, step {event.step:,}: {event.event} {_particulars(event)}", _colour(index))
        for index, run in enumerate(runs)
        for event in (run.record.events if run.record else ())
        if event.step is not None and 0 < event.step <= last_step
    ]
    figures = []
    for metric, title, from_zero in CHARTS:
        curves = [Curve(run.metrics[metric], _colour(index)) for index, run in enumerate(runs) if metric in run.metrics]
        if curves:
            figures.append(chart(title, curves, marks, last_step, from_zero))
    return tag("div", *figures, class_="charts") if figures else tag("p", "No step has been taken yet.")


def _differences(runs: list[Run]) -> Iterator[Markup]:
    known = [(label, run.record) for label, run in zip(_labels(runs), runs, strict=True) if run.record]
    if len(known) < 2:
        return
    configs = [dict(_dotted(record.config)) for _, record in known]
    rows = []
    for key in dict.fromkeys(key for config in configs for key in config):
        if any(config.get(key) != configs[0].get(key) for config in configs):
            rows.append([key, *(_value(config.get(key)) for config in configs)])
    yield tag("h2", "Where the configs differ")
    yield table(["Key", *(label for label, _ in known)], rows) if rows else tag("p", "Nowhere.")


def _details(run: Run, label: Markup) -> Markup:
    if (record := run.record) is None:
        return Markup()
    stages = [
        [
            name,
            f"{stage.first_step:,} to {stage.step:,}",
            stage.resume_count,
            format_duration(stage.duration_seconds),
            *_energy(stage.energy),
            f"{stage.hardware.get('ranks')} x {stage.hardware.get('gpu') or stage.hardware.get('cpu')}",
        ]
        for name, stage in record.stages.items()
    ]
    facts = [("last start" if label == "steps" else label, text) for label, text in record.summary.items()]
    if parent := record.parent:
        facts.append(("fine-tunes" if parent.finetune else "branch of", f"{parent.checkpoint}, step {parent.step:,}"))
    facts.append(("versions", ", ".join(" ".join(each) for each in record.versions.items())))
    notes = [*record.notes, *(record.energy.notes if record.energy else ())]
    events = [[_moment(each.time), _value(each.step), each.event, _particulars(each)] for each in record.events]
    shown = f"the last {MOST_EVENTS} of " * (len(events) > MOST_EVENTS)
    config = [[key, _value(value)] for key, value in _dotted(record.config)]
    return tag(
        "section",
        tag("h2", label),
        tag("dl", *(part for name, text in facts for part in (tag("dt", name), tag("dd", text)))),
        table(["Stage", "Steps", "Resumes", "Time", "Energy", "CO₂", "Hardware"], stages),
        tag("ul", *(tag("li", note) for note in notes)),
        _folded(f"Events ({shown}{len(events):,})", table(["UTC", "Step", "Event", ""], events[-MOST_EVENTS:])),
        _folded("The whole config", table(["Key", "Value"], config)),
    )


def _folded(summary: str, content: Markup) -> Markup:
    return tag("details", tag("summary", summary), content)


def _particulars(event: Event) -> str:
    return ", ".join(f"{key}: {_value(each)}" for key, each in (event.model_extra or {}).items() if each is not None)


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}" if 0 <= seconds < 1e11 else NONE


def _dotted(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _value(value: Any) -> str:
    return NONE if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

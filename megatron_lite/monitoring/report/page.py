"""The report's sections."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.resources import files
from itertools import accumulate, cycle
from typing import Any

from megatron_lite.monitoring.record_format import Energy
from megatron_lite.monitoring.report.charts import Chart, particulars
from megatron_lite.monitoring.report.drawing import inline_svg
from megatron_lite.monitoring.report.groups import RunGroup, as_text, differing_keys, dotted, training_config
from megatron_lite.monitoring.report.markup import Markup, table, tag
from megatron_lite.monitoring.report.results import NONE, ranked, summary
from megatron_lite.monitoring.report.runs import Run
from megatron_lite.utils.units import format_duration

MOST_EVENTS = 500

_HEAD = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render_page(groups: list[RunGroup], losses: list[str], headline: list[Chart], others: list[Chart]) -> str:
    runs = [run for group in groups for run in group.runs]
    title = ", ".join(run.name for run in runs) if len(runs) <= 4 else f"{len(runs)} runs"
    return whole_page(
        title,
        tag("nav", *map(_label, groups)),
        figures(headline) if headline or others else tag("p", "No step has been taken yet."),
        *_ranking(groups, losses),
        *_other_charts(others),
        *_differences(groups),
        tag("h2", "Runs"),
        _overview(runs),
        *(_details(run, is_open=len(runs) <= 2) for run in runs),
    )


def whole_page(title: str, *parts: Markup) -> str:
    style = Markup(files(__package__).joinpath("style.css").read_text(encoding="utf-8"))
    head = tag("head", Markup(_HEAD), tag("title", title), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', tag('h1', title), *parts), lang='en')}\n"


def _label(group: RunGroup) -> Markup:
    """With a sample of its line."""
    colour, dashes = group.style
    ends = accumulate(2 * length for length in dashes or (1, 0))
    stops = ", ".join(f"{ink} 0 {end:g}px" for ink, end in zip(cycle((colour, "transparent")), ends))
    return tag("span", tag("i", style=f"background: repeating-linear-gradient(90deg, {stops})"), group.label)


def _ranking(groups: list[RunGroup], losses: list[str]) -> Iterator[Markup]:
    rows = [(_label(group), summary(group, losses)) for group in ranked(groups, next(iter(losses), None))]
    yield table(["Config", *rows[0][1]], ([label, *row.values()] for label, row in rows))
    if any(len(group.runs) > 1 for group in groups):
        text = "A line is the mean of the seeds, and its band their range. After ± stands their standard deviation."
        yield tag("p", text, class_="note")


def figures(charts: list[Chart]) -> Markup:
    drawn = (
        tag("figure", tag("figcaption", chart.title), inline_svg(chart), tag("p", chart.caption, class_="note"))
        for chart in charts
    )
    return tag("div", *drawn, class_="charts")


def _other_charts(charts: list[Chart]) -> Iterator[Markup]:
    """By the first part of their metrics' names."""
    sections = defaultdict(list)
    for chart in charts:
        sections[chart.name.partition("/")[0]].append(chart)
    for name, members in sections.items():
        yield tag("h2", name)
        yield figures(members)


def _differences(groups: list[RunGroup]) -> Iterator[Markup]:
    groups = [group for group in groups if group.runs[0].record]
    if len(groups) < 2:
        return
    configs, labels = [training_config(group.runs[0]) for group in groups], list(map(_label, groups))
    rows = [[key, *(_value(config.get(key)) for config in configs)] for key in differing_keys(configs)]
    yield tag("h2", "Where the configs differ")
    if not rows:
        yield tag("p", "In nothing that is trained.")
    elif len(groups) <= max(4, len(rows)):
        yield table(["Key", *labels], rows)
    else:
        keys, *by_group = zip(["Config", *labels], *rows, strict=True)
        yield table(keys, by_group)


def _overview(runs: list[Run]) -> Markup:
    def row(run: Run) -> list[str]:
        if (record := run.record) is None:
            return [run.name, run.status or NONE, f"{run.step:,}", NONE, NONE, NONE, NONE]
        costs = [format_duration(record.duration_seconds), str(record.resume_count), *_energy(record.energy)]
        return [run.name, run.status, f"{record.step:,} of {record.total_steps:,}", *costs]

    return table(["Run", "Status", "Step", "Time", "Resumes", "Energy", "CO₂"], map(row, runs))


def _energy(energy: Energy | None) -> list[str]:
    if energy is None:
        return ["not tracked", NONE]
    estimated = f" ({energy.estimated_kwh / energy.kwh:.0%} estimated)" if energy.kwh else ""
    kwh = f"{energy.kwh:,.1f} kWh" if energy.kwh >= 1 else f"{1000 * energy.kwh:.3g} Wh"
    co2 = f"{energy.co2_kg:,.1f} kg" if energy.co2_kg >= 1 else f"{1000 * energy.co2_kg:.3g} g"
    return [kwh + estimated, f"about {co2}"]


def _details(run: Run, is_open: bool) -> Markup:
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
    events = [[_moment(each.time), _value(each.step), each.event, particulars(each)] for each in record.events]
    shown = f"the last {MOST_EVENTS} of " * (len(events) > MOST_EVENTS)
    config = [[key, _value(value)] for key, value in dotted(record.config)]
    return tag(
        "details",
        tag("summary", run.name),
        tag("dl", *(part for name, text in facts for part in (tag("dt", name), tag("dd", text)))),
        table(["Stage", "Steps", "Resumes", "Time", "Energy", "CO₂", "Hardware"], stages),
        tag("ul", *(tag("li", note) for note in notes)),
        _folded(f"Events ({shown}{len(events):,})", table(["UTC", "Step", "Event", ""], events[-MOST_EVENTS:])),
        _folded("The whole config", table(["Key", "Value"], config)),
        **({"open": ""} if is_open else {}),
    )


def _folded(summary: str, content: Markup) -> Markup:
    return tag("details", tag("summary", summary), content)


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}" if 0 <= seconds < 1e11 else NONE


def _value(value: Any) -> str:
    return NONE if value is None else as_text(value)

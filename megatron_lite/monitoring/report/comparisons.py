"""Charts of the final loss: against each swept key, and against the model's size. Only finished runs count."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.monitoring.report.charts import TITLES, Chart, Line
from megatron_lite.monitoring.report.groups import VARIANT, RunGroup, as_text, describe, differing_keys
from megatron_lite.monitoring.report.progress import total
from megatron_lite.monitoring.report.scaling import fit_scaling_law
from megatron_lite.monitoring.report.styles import styles_for


class _Result(NamedTuple):
    group: RunGroup
    mean: float
    low: float
    high: float


def comparison_charts(groups: list[RunGroup], metric: str) -> list[Chart]:
    results = [
        _Result(group, finals.mean(), finals.min(), finals.max())
        for group in groups
        if group.is_finished and (finals := group.finals(metric)) is not None
    ]
    keys = differing_keys([each.group.settings for each in results if each.group.settings])
    keys = [key for key in keys if key != VARIANT] or keys  # beside another key, the variants are the lines
    title = f"Final {TITLES.get(metric, metric).lower() if metric in TITLES else metric}"
    charts = [*(_against_key(results, key, metric, title) for key in keys), _scaling(results, metric, title)]
    return [chart for chart in charts if chart]


def _against_key(results: list[_Result], key: str, metric: str, title: str) -> Chart | None:
    """A line joins the results that agree on every other key."""
    results = [each for each in results if key in each.group.settings]
    series: dict[str, list[_Result]] = defaultdict(list)
    for each in results:
        series[describe(_without(each.group.settings, key))].append(each)
    if len(series) == len(results):
        return None
    values = list({as_text(value := each.group.settings[key]): value for each in results}.values())
    is_numeric = all(type(value) in (int, float) for value in values)
    places = {as_text(value): float(value if is_numeric else index) for index, value in enumerate(values)}
    styles = styles_for([_without(members[0].group.settings, key) for members in series.values()])
    lines = []
    for (label, members), style in zip(series.items(), styles, strict=True):
        points = np.array(sorted((places[as_text(each.group.settings[key])], *each[1:]) for each in members))
        x, y, low, high = points.T
        lines.append(Line(label, style, x, y, low, high, "joined points" if is_numeric else "points"))
    log_x = is_numeric and 0 < 4 * min(values) <= max(values)
    ticks = {place: text for text, place in places.items()} if len(places) <= 8 or not is_numeric else {}
    return Chart(f"{metric} by {key}", title, key, lines, log_x, ticks)


def _scaling(results: list[_Result], metric: str, title: str) -> Chart | None:
    """One law for each mix of layer types, through the lowest loss at each size and token count."""
    families: dict[str, dict[tuple[int, float], _Result]] = defaultdict(dict)
    for each in sorted(results, key=lambda each: -each.mean):
        run = each.group.runs[0]
        if run.record and (tokens := total(run, "tokens")):
            families[_layer_types(run.record.config)][run.record.parameters, tokens] = each
    lines, laws = [], []
    for (family, best), style in zip(sorted(families.items()), styles_for([{}] * len(families)), strict=True):
        sizes, tokens_of, loss, low, high = np.array(sorted((*at, *each[1:]) for at, each in best.items())).T
        if (law := fit_scaling_law(sizes, tokens_of, loss)) is None:
            continue
        lines.append(Line(family, style, sizes, loss, low, high, "points"))
        x = np.geomspace(sizes.min(), sizes.max(), 50)
        for tokens in np.unique(tokens_of) if law.B else [1.0]:
            y, label = law.loss(x, tokens), f"{family}: {law}" + f", D = {tokens:,.0f}" * bool(law.B)
            lines.append(Line(label, style, x, y, y, y, "fit"))
        laws.append(f"{family}: {law}, within {law.error:.2%} (rms).")
    caption = " ".join([*laws, "N is all parameters, and D tokens."])
    return Chart(f"{metric} scaling", title, "parameters", lines, log_x=True, caption=caption) if lines else None


def _layer_types(config: dict[str, Any]) -> str:
    def names(entry: Any) -> list[str]:
        if isinstance(entry, list):
            return [name for each in entry for name in names(each)]
        name = str(entry.get("type") if isinstance(entry, dict) else entry)
        return [] if re.fullmatch(r"all|None|\d+", name) else [name]

    return " + ".join(sorted(set(names([config.get("attention_config"), config.get("ffn_config")])))) or "global"


def _without(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != key}

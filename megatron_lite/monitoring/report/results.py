"""A row of final values for each run, and a ranking of the groups."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from megatron_lite.monitoring.report.groups import RunGroup, as_text
from megatron_lite.monitoring.report.progress import total
from megatron_lite.monitoring.report.runs import Run

NONE = "\N{EN DASH}"
_SCORES = ("train/", "validation/", "validation_ema/", "test/", "test_ema/", "eval/")


def metric_names(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.metrics))


def loss_metrics(runs: list[Run]) -> list[str]:
    """What the runs are compared by: the validation losses, or without any the training loss."""
    losses = [name for name in metric_names(runs) if name.endswith(("/lm_loss", "/loss"))]
    validation = sorted((name for name in losses if name.startswith("validation/")), key=lambda name: name.count("/"))
    return validation or [name for name in losses if name.startswith("train/")]


def result_rows(runs: list[Run]) -> list[dict[str, Any]]:
    """Only the columns under `runtime/` depend on the machine, or on interruptions."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    scores = sorted(name for name in metric_names(runs) if name.startswith(_SCORES) and name != "train/tokens")
    rows = []
    for run in runs:
        tokens, flops = (
            None if (amount := total(run, axis)) is None else round(amount) for axis in ("tokens", "flops")
        )
        speed, memory = (run.metrics.get(f"runtime/{name}") for name in ("tokens_per_sec", "peak_memory_bytes"))
        rows.append(
            {"name": run.name}
            | {key: as_text(run.settings[key]) if key in run.settings else None for key in keys}
            | {"status": run.status, "step": run.step, "parameters": run.record and run.record.parameters}
            | {"tokens": tokens, "flops": flops}
            | {name: run.final(name) for name in scores}
            | {
                "runtime/hours": total(run, "hours"),
                "runtime/tokens_per_sec": speed and float(sorted(speed.values)[len(speed.values) // 2]),
                "runtime/peak_memory_bytes": memory and float(memory.values.max()),
            }
        )
    return rows


def to_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in (rows[0].keys() if rows else (), *(row.values() for row in rows)):
        writer.writerow(map(_as_cell, row))
    return text.getvalue()


def ranked(groups: list[RunGroup], metric: str | None) -> list[RunGroup]:
    """The lowest first. Unfinished runs come last, since their values are from earlier steps."""

    def rank(group: RunGroup) -> tuple[bool, float]:
        finals = group.finals(metric or "")
        return not group.is_finished, math.inf if finals is None else float(finals.mean())

    return sorted(groups, key=rank)


def summary(group: RunGroup, losses: list[str]) -> Mapping[str, str]:
    """A row of the ranking, after its label. Losses are the seeds' mean and sample standard deviation."""
    first = group.runs[0]
    tokens, flops = total(first, "tokens"), total(first, "flops")
    row = {
        "Seeds": str(len(group.runs)),
        "Status": first.status or NONE,
        "Parameters": f"{first.record.parameters:,}" if first.record else NONE,
        "Tokens": f"{tokens:,.0f}" if tokens else NONE,
        "FLOPs": f"{flops:.2e}" if flops else NONE,
    }
    for metric in losses:
        finals = group.finals(metric)
        spread = f" ± {finals.std(ddof=1):.4f}" if finals is not None and len(finals) > 1 else ""
        row[metric] = NONE if finals is None else f"{finals.mean():.4f}{spread}"
    return row


def _as_cell(value: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+@-]", value) and not re.fullmatch(r"-[0-9.e+-]+", value)
    return f"'{value}" if is_formula else value

"""Write the page, and each figure with its data."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from megatron_lite.monitoring.report.charts import Chart, metric_charts
from megatron_lite.monitoring.report.comparisons import comparison_charts
from megatron_lite.monitoring.report.drawing import save_figure
from megatron_lite.monitoring.report.groups import group_seeds
from megatron_lite.monitoring.report.page import render_page
from megatron_lite.monitoring.report.results import loss_metrics, metric_names, result_rows, to_csv
from megatron_lite.monitoring.report.runs import Run, link_branches
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.files import atomic_path


class Report:
    def __init__(self, runs: list[Run], axis: str = "steps", loss: str | None = None, only: Sequence[str] = ()) -> None:
        """`loss` is the metric to compare by, and `only` has patterns of the metrics to draw."""
        link_branches(runs)
        self._runs, self._groups, metrics = runs, group_seeds(runs), metric_names(runs)
        if loss and loss not in metrics:
            raise UserError(f"--loss {loss}: no run logged that. {_logged(metrics)}")
        for pattern in only:
            if not any(fnmatchcase(name, pattern) for name in metrics):
                raise UserError(f"--metrics {pattern}: no run logged that. {_logged(metrics)}")
        self._losses = [loss] if loss else loss_metrics(runs)
        drawn = [name for name in metrics if not only or any(fnmatchcase(name, pattern) for pattern in only)]
        curves = metric_charts(self._groups, drawn, axis)
        first = ["train/lm_loss", "train/loss", *self._losses]
        self._others = [chart for chart in curves if chart.name not in first]
        self._headline = [chart for chart in curves if chart.name in first]
        self._headline += [chart for name in self._losses for chart in comparison_charts(self._groups, name)]

    def write_page(self, path: Path) -> None:
        write_text(path, render_page(self._groups, self._losses, self._headline, self._others))

    def write_figures(self, folder: Path, formats: Sequence[str]) -> None:
        write_text(folder / "runs.csv", to_csv(result_rows(self._runs)))
        for stem, chart in _by_file_name([*self._headline, *self._others]).items():
            write_text(folder / f"{stem}.csv", to_csv(chart.rows()))
            for file_format in formats:
                with _writing(folder / f"{stem}.{file_format}") as scratch:
                    save_figure(chart, scratch, file_format)


def _logged(metrics: list[str]) -> str:
    return f"They have {', '.join(metrics[:30])}{' and more' * (len(metrics) > 30)}."


def _by_file_name(charts: list[Chart]) -> dict[str, Chart]:
    """Without dots, which LaTeX takes for the start of the extension."""
    named: dict[str, Chart] = {}
    for chart in charts:
        stem = re.sub(r"\W+", "-", chart.name).strip("-")[:150] or "metric"
        named[f"{stem}-{len(named)}" if stem in named or stem == "runs" else stem] = chart
    return named


def write_text(path: Path, text: str) -> None:
    with _writing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as scratch:
            yield scratch
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}). Choose another place.") from None

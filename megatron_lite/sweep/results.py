"""Compare a sweep's runs: a table, `results.csv` and a report."""

from collections.abc import Sequence
from pathlib import Path

from megatron_lite.config.data import DataConfig, TokenizerConfig
from megatron_lite.monitoring.metrics_file import METRICS_FILE
from megatron_lite.monitoring.report.groups import group_seeds
from megatron_lite.monitoring.report.results import loss_metrics, ranked, result_rows, summary, to_csv
from megatron_lite.monitoring.report.runs import Run, read_run
from megatron_lite.sweep.state import REPORT_FILE, RESULTS_FILE, RunFolders, read_state
from megatron_lite.utils.files import write_text_atomically
from megatron_lite.utils.notices import notice


def read_sweeps(folders: Sequence[Path]) -> list[Run]:
    """The runs of each one's latest grid. Of several sweeps, the folder is one more swept key."""
    folders = list({folder.resolve(): folder for folder in folders}.values())
    runs = []
    for folder in folders:
        for name, settings in read_state(folder).grid.items():
            place = RunFolders(folder, name)
            if len(folders) > 1:
                name, settings = str(folder / name), settings | {"sweep": str(folder)}
            run = read_run(place.log_dir, name) if (place.log_dir / METRICS_FILE).exists() else Run(name)
            run.settings, run.status = settings, place.status
            runs.append(run)
    _point_out_changed_data(runs)
    return runs


def write_results(folder: Path) -> list[Run]:
    from megatron_lite.monitoring.report.writing import Report

    runs = read_sweeps([folder])
    write_text_atomically(folder / RESULTS_FILE, to_csv(result_rows(runs)))
    Report(runs).write_page(folder / REPORT_FILE)
    return runs


def ranking_table(runs: list[Run]) -> str:
    losses = loss_metrics(runs)
    rows = [{"Config": g.label, **summary(g, losses)} for g in ranked(group_seeds(runs), next(iter(losses), None))]
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def describe_ending(folders: RunFolders) -> str:
    if folders.status != "failed" or not folders.output.exists():
        return f"{folders.name}: {folders.status}"
    error = f"\n{folders.output.read_text(errors='replace')}".rpartition("\nerror: ")[2].strip().splitlines() or [""]
    reason = error[0] if len(error) == 1 else f"{error[0]} ... {error[-1]}"
    return f"{folders.name}: failed: {reason[:400]} (see {folders.output})"


def _point_out_changed_data(runs: list[Run]) -> None:
    """A run's name stands for its config, which holds the data's paths but not its contents."""
    keys = (*DataConfig.model_fields, *TokenizerConfig.model_fields)
    first_to_read: dict[str, tuple[str, list[str]]] = {}
    for name, record in ((run.name, run.record) for run in runs if run.record and run.record.stages):
        *_, stage = record.stages.values()
        data = [source.get("fingerprint") for source in stage.dataset.get("train") or ()]
        other, other_data = first_to_read.setdefault(str([record.config.get(key) for key in keys]), (name, data))
        if data != other_data:
            notice(
                f"{other} and {name} read different tokens from the same paths, so the data has changed between them"
            )
            return

"""Compare runs on one self-contained HTML page, and write its figures and their data for a paper.

Runs that differ only in their seeds are drawn as a mean with a band.
"""

import argparse
from pathlib import Path

from megatron_lite.utils.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log_dirs", nargs="+", metavar="LOG_DIR", help="a run's log_dir, or a sweep's folder")
    parser.add_argument("--output", type=Path, default="report.html", metavar="FILE.html", help="default: report.html")
    parser.add_argument("--x", choices=("steps", "tokens", "flops", "hours"), default="steps", help="the x axis")
    parser.add_argument("--loss", metavar="METRIC", help="what to compare by; default: the validation losses")
    parser.add_argument("--metrics", nargs="+", default=[], metavar="PATTERN", help="draw only these, as in 'train/*'")
    parser.add_argument("--figures", type=Path, metavar="DIR", help="also write each figure, and its data as CSV")
    parser.add_argument("--format", nargs="+", choices=("pdf", "svg", "png"), help="of the figures; default: pdf")


def run(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    if output.suffix.lower() not in (".html", ".htm"):  # as when a run's own file is given by mistake
        raise UserError(f"--output {output}: give a name that ends in .html. For figures as files, add --figures DIR.")
    if arguments.format and not arguments.figures:
        raise UserError("--format is that of the figures' files. Add --figures DIR.")

    from megatron_lite.monitoring.report.runs import read_runs
    from megatron_lite.monitoring.report.writing import Report
    from megatron_lite.sweep.results import read_sweeps
    from megatron_lite.sweep.state import is_sweep

    sweeps = [Path(folder) for folder in arguments.log_dirs if is_sweep(Path(folder))]
    runs = read_sweeps(sweeps) + read_runs([folder for folder in arguments.log_dirs if Path(folder) not in sweeps])
    report = Report(runs, arguments.x, arguments.loss, arguments.metrics)
    report.write_page(output)
    print(output)
    if arguments.figures:
        report.write_figures(arguments.figures, arguments.format or ["pdf"])
        print(arguments.figures)

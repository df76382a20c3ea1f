"""Write one self-contained HTML page about one run or several: curves, events, energy, and how their configs differ."""

import argparse
from pathlib import Path

from megatron_lite.utils.errors import UserError
from megatron_lite.utils.files import atomic_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log_dirs", nargs="+", metavar="LOG_DIR", help="a folder with metrics.jsonl and run.json")
    parser.add_argument("--output", type=Path, default="report.html", metavar="FILE.html", help="default: report.html")


def run(arguments: argparse.Namespace) -> None:
    output: Path = arguments.output
    if output.suffix.lower() not in (".html", ".htm"):  # as when a run's own file is given by mistake
        raise UserError(f"--output {output}: give a name that ends in .html.")

    from megatron_lite.monitoring.report import read_runs, render_page

    page = render_page(read_runs(arguments.log_dirs))
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(output) as scratch:
            scratch.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"--output {output} cannot be written ({error.strerror}). Choose another.") from None
    print(output)

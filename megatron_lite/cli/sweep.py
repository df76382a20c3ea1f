"""Train every combination of some variants and values, here or as a SLURM array, and compare the runs.

Run again, it resumes what is unfinished. It prints a ranking, and writes DIR/results.csv and DIR/report.html.
The exit code is 1 if a run failed or was lost.
"""

import argparse
import shlex
from pathlib import Path

from megatron_lite.cli.options import add_config_arguments, in_conf_dir, overrides_from, positive_integer, world_size
from megatron_lite.plugins.loading import load_plugins
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--variants", nargs="+", action="extend", default=[], metavar="FILE", help="configs, each overriding CONFIG"
    )
    parser.add_argument(
        "--grid", action="append", default=[], metavar="KEY=[A,B]", help="a key's values, as 'seed=[1,2]'; repeatable"
    )
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="for the runs and their results")
    parser.add_argument(
        "--nproc", type=world_size, metavar="N", help="ranks of each run on each node; default: as its layout needs"
    )
    parser.add_argument(
        "--jobs", type=positive_integer, metavar="N", help="most runs at once; default: as many as the GPUs hold"
    )
    parser.add_argument("--slurm", action="store_true", help="submit the runs as a job array, and wait for it")
    parser.add_argument(
        "--sbatch", type=shlex.split, action="extend", default=[], metavar="OPTIONS", help="as in --sbatch='-p gpu'"
    )


def run(arguments: argparse.Namespace) -> int:
    from megatron_lite.sweep import grid, local, results, slurm
    from megatron_lite.sweep.state import REPORT_FILE, RESULTS_FILE, RunFolders, locked_state
    from megatron_lite.sweep.tasks import Task

    if arguments.sbatch and not arguments.slurm:
        raise UserError("--sbatch has no effect without --slurm. Add that, or leave it out.")
    load_plugins(arguments.plugins)
    configs, variants = in_conf_dir(arguments, arguments.configs), in_conf_dir(arguments, arguments.variants)
    points = grid.expand(configs, variants, grid.parse_grid(arguments.grid), overrides_from(arguments), arguments.nproc)
    gpus = [] if arguments.slurm else local.local_gpus(points)

    folder, stopped_by = arguments.output.expanduser(), None
    with locked_state(folder) as state:
        tasks = [Task.of(point, RunFolders(folder, name)) for name, point in state.adopt(folder, points).items()]
        state.write(folder)
        tasks = [task for task in tasks if task.folders.status != "finished"]
        say(f"{len(points)} run(s), of which {len(points) - len(tasks)} have finished")
        if arguments.slurm:
            slurm.submit(folder, state, tasks, arguments.jobs, arguments.sbatch)
        else:
            stopped_by = local.run_locally(tasks, gpus, arguments.jobs)
    if arguments.slurm:
        slurm.wait(folder, state)

    runs = results.write_results(folder)
    print(results.ranking_table(runs))
    say(f"wrote {folder / RESULTS_FILE} and {folder / REPORT_FILE}")
    if left := sum(run.status != "finished" for run in runs):
        say(f"{left} of {len(runs)} runs have not finished. The same command resumes them")
    return 128 + stopped_by if stopped_by else int(any(run.status not in ("finished", "stopped") for run in runs))

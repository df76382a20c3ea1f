"""Score a checkpoint on tasks of lm-evaluation-harness, and print the table."""

import argparse
import time
from pathlib import Path

from megatron_lite.cli.checkpoint_options import add_checkpoint_arguments, check_writable, checkpoint_config, show
from megatron_lite.cli.options import positive_integer
from megatron_lite.config import NeoXArgs
from megatron_lite.utils.notices import is_first_rank, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--tasks", required=True, metavar="A,B", help="tasks, groups or globs")
    parser.add_argument("--include-path", action="append", metavar="DIR", help="a folder of your own tasks; repeatable")
    parser.add_argument("--limit", type=positive_integer, metavar="N", help="only each task's first N documents")
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="solved examples before each question")
    parser.add_argument("--output", type=Path, metavar="FILE", help="gets the harness's results, as JSON")


def run(arguments: argparse.Namespace) -> None:
    args = checkpoint_config(
        arguments,
        {"eval_task_options"},
        eval_tasks=[name.strip() for name in arguments.tasks.split(",") if name.strip()],
        eval_include_path=arguments.include_path,
        eval_limit=arguments.limit,
        eval_num_fewshot=arguments.num_fewshot,
    )
    _evaluate(args, arguments.output)


def run_with_config(args: NeoXArgs) -> None:
    """GPT-NeoX's eval.py."""
    prefix = args.evaluation.eval_results_prefix
    if is_first_rank():
        _evaluate(args, Path(f"{prefix}{'_' * bool(prefix)}eval_results_{time.strftime('%m-%d-%Y-%H-%M-%S')}.json"))


def _evaluate(args: NeoXArgs, output: Path | None) -> None:
    if output is not None:
        check_writable(output)

    from megatron_lite.inference.loading import load
    from megatron_lite.inference.requests import Server
    from megatron_lite.inference.tasks import Tasks, describe, write_results

    tasks = Tasks(args.evaluation)
    checkpoint, predictor, codec = load(args)
    results = tasks.run(Server(predictor, codec), checkpoint.step)
    if output is not None:
        write_results(results, output)
        say(f"Wrote {output}.")
    show(describe(results))

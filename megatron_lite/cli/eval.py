"""Score a checkpoint on files of your own or on tasks of lm-evaluation-harness, and print the table."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from megatron_lite.cli.checkpoint_options import add_checkpoint_arguments, check_writable, checkpoint_config, show
from megatron_lite.cli.options import positive_integer
from megatron_lite.config import NeoXArgs
from megatron_lite.config.data import ROW_KEYS
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import is_first_rank, say

DATA_KEYS = (*ROW_KEYS, "valid_tokens", "jsonl_key", "token_dtype", "data_cache_dir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument(
        "--data", nargs="+", action="extend", default=[], metavar="PATH", help="any data that train reads"
    )
    parser.add_argument("--tasks", default="", metavar="A,B", help="tasks, groups or globs")
    parser.add_argument("--include-path", action="append", metavar="DIR", help="a folder of your own tasks; repeatable")
    parser.add_argument("--limit", type=positive_integer, metavar="N", help="only each task's first N documents")
    parser.add_argument("--num-fewshot", type=int, metavar="N", help="solved examples before each question")
    parser.add_argument(
        "--apply-chat-template", "--chat", action="store_true", help="put the tasks' questions as a user's messages"
    )
    parser.add_argument("--chat-template", metavar="NAME", help="in place of the checkpoint's template")
    parser.add_argument("--output", type=Path, metavar="FILE", help="gets the results, as JSON")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.tasks.strip(", "):
        if not arguments.data:
            raise UserError("there is nothing to score. Add --data PATH or --tasks A,B")
        if (arguments.include_path, arguments.limit, arguments.num_fewshot) != (None, None, None):
            raise UserError(
                "--include-path, --limit and --num-fewshot are for --tasks. For --data: --set valid_tokens=N"
            )
        if arguments.apply_chat_template:
            raise UserError("--apply-chat-template is for --tasks. Conversations in --data always get the template")
    elif arguments.chat_template and not (arguments.apply_chat_template or arguments.data):
        raise UserError("tasks use --chat-template only with --apply-chat-template. Add that")
    args = checkpoint_config(
        arguments,
        {"eval_task_options", *(DATA_KEYS if arguments.data else ())},
        eval_tasks=[name.strip() for name in arguments.tasks.split(",") if name.strip()],
        eval_include_path=arguments.include_path,
        eval_limit=arguments.limit,
        eval_num_fewshot=arguments.num_fewshot,
        eval_apply_chat_template=arguments.apply_chat_template or None,
        chat_template=arguments.chat_template,
    )
    _evaluate(args, arguments.output, list(dict.fromkeys(arguments.data)))


def run_with_config(args: NeoXArgs) -> None:
    """GPT-NeoX's eval.py."""
    prefix = args.evaluation.eval_results_prefix
    if is_first_rank():
        _evaluate(args, Path(f"{prefix}{'_' * bool(prefix)}eval_results_{time.strftime('%m-%d-%Y-%H-%M-%S')}.json"))


def _evaluate(args: NeoXArgs, output: Path | None, paths: Sequence[str] = ()) -> None:
    if output is not None:
        check_writable(output)

    from megatron_lite.inference import data_loss, tasks
    from megatron_lite.inference.loading import load
    from megatron_lite.inference.requests import Server

    chosen = tasks.Tasks(args.evaluation) if args.evaluation.eval_tasks or not paths else None
    loaded = load(args)
    losses = data_loss.losses_on(paths, args, loaded) if paths else {}
    results = chosen.run(Server(loaded.predictor, loaded.codec), loaded.checkpoint.step) if chosen else {}
    if output is not None:
        tasks.write_results(results | ({"step": loaded.checkpoint.step, "data": losses} if losses else {}), output)
        say(f"Wrote {output}.")
    tables = [data_loss.describe(losses)] if losses else []
    show("\n\n".join(tables + ([tasks.describe(results)] if chosen else [])))

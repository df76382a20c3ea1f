"""GPT-NeoX's command line: deepy.py SCRIPT CONFIG... Each flag sets the config key of the same name."""

import os
import sys

from megatron_lite.cli.exits import exit_code_of

# Scripts other than train.py, each with the module whose `run_with_config(args)` does its work.
_OTHER_SCRIPTS = {"generate.py": "megatron_lite.cli.generate", "eval.py": "megatron_lite.cli.eval"}

_KEY_FLAGS = (
    ("--wandb_group",),
    ("--wandb_run_name",),
    ("--wandb_team",),
    ("--iteration",),
    ("-H", "--hostfile"),
    ("--eval_results_prefix",),
    ("-i", "--sample_input_file"),
    ("-o", "--sample_output_file"),
)


def main(argv: list[str] | None = None) -> int:
    return exit_code_of(lambda: _run(sys.argv[1:] if argv is None else argv))


def _run(argv: list[str]) -> int | None:
    import argparse
    import importlib

    from megatron_lite.cli import train  # here, where Ctrl-C is handled
    from megatron_lite.cli.options import config_from
    from megatron_lite.cli.parser import Parser
    from megatron_lite.utils.errors import UserError

    parser = Parser(prog="deepy.py", description=__doc__)
    parser.add_argument("script", metavar="SCRIPT", help=", ".join(["train.py", *_OTHER_SCRIPTS]))
    train.add_arguments(parser)
    parser.add_plugin_option()
    flags = [parser.add_argument(*names) for names in _KEY_FLAGS]
    flags.append(parser.add_argument("--eval_tasks", nargs="+"))
    flags.append(parser.add_argument("--autotuning", help=argparse.SUPPRESS))  # so that it is refused by name
    arguments = parser.read(argv)
    keys = {flag.dest: getattr(arguments, flag.dest) for flag in flags}
    script = os.path.basename(arguments.script).removesuffix(".py") + ".py"
    if script == "train.py":
        return train.start(arguments, lambda: config_from(arguments, **keys))
    if script not in _OTHER_SCRIPTS:
        known = ", ".join(["train.py", *_OTHER_SCRIPTS])
        raise UserError(f"the first argument must be a script ({known}), not {arguments.script}. Configs come after it")
    if arguments.nproc or arguments.prepare_only or arguments.default_save:
        raise UserError(f"--nproc, --prepare-only and --default-save are for train.py; {script} runs in one process")
    exit_code: int | None = importlib.import_module(_OTHER_SCRIPTS[script]).run_with_config(
        config_from(arguments, **keys)
    )
    return exit_code

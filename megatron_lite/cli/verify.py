"""Check a config on this machine or cluster: train a few steps, and compare each with one process in fp32.

It also saves and resumes. The exit code is 0 if all agrees, and 1 if not. The ranks start as they do for `train`, and
nothing is written to the run's own folders.
"""

import argparse

from megatron_lite.cli.options import add_config_arguments, config_from, positive_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--nproc", type=positive_integer, metavar="N", help="run N ranks on this machine")
    parser.add_argument("--steps", type=positive_integer, default=3, metavar="N", help="steps to compare; 3 by default")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    from megatron_lite.launch import launch
    from megatron_lite.launch.rules import Program
    from megatron_lite.verification.isolation import isolated

    program = Program("megatron_lite.verification.run:verify", {"steps": arguments.steps, "as_json": arguments.json})
    return launch(lambda: isolated(config_from(arguments)), arguments.nproc, program)

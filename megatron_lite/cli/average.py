"""Average the weights of several checkpoints of one model, whatever layouts saved them."""

import argparse
from pathlib import Path

from megatron_lite.cli.options import add_ema_argument
from megatron_lite.utils.notices import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoints", nargs="+", metavar="CHECKPOINT", help="one step's folder, or a save folder")
    parser.add_argument("--output", required=True, type=Path, metavar="OUT", help="a new folder")
    parser.add_argument(
        "--weights", nargs="+", type=float, metavar="W", help="one for each checkpoint; normalised, equal by default"
    )
    add_ema_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from megatron_lite.surgery.averaging import average

    average(arguments.checkpoints, arguments.output.expanduser(), arguments.weights, arguments.ema)
    say(f"Wrote the mean of {len(arguments.checkpoints)} checkpoint(s) to {arguments.output}")

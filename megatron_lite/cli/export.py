"""Turn a checkpoint into a Hugging Face model: one of the class that fits it, or one that brings its own code."""

import argparse
from pathlib import Path

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli.options import add_ema_argument
from megatron_lite.utils.notices import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a save folder (its newest step), or one step's folder"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    add_ema_argument(parser)
    parser.add_argument("--precision", choices=("fp32", "fp16", "bfloat16"), help="by default, as it is stored")
    parser.add_argument(
        "--remote-code", action="store_true", help="write the model's code too, for trust_remote_code=True"
    )
    parser.add_argument(
        "--no-check", action="store_true", help="do not compare the logits, which loads the whole model"
    )


def run(arguments: argparse.Namespace) -> None:
    checkpoint = Checkpoint.open(arguments.checkpoint, arguments.ema)

    from megatron_lite.checkpoint.model import DTYPES
    from megatron_lite.interop.hf_export import export_model
    from megatron_lite.interop.remote_code.exporting import export_with_code

    export = export_with_code if arguments.remote_code else export_model
    class_name = export(checkpoint, arguments.out, DTYPES.get(arguments.precision), check=not arguments.no_check)
    which = "the running average at " * arguments.ema
    say(f"Exported {which}step {checkpoint.step:,} to {arguments.out}, as a {class_name}.")

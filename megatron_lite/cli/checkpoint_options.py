"""What the verbs that run a checkpoint's model share."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli.options import add_ema_argument
from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.config.loading import parse_override
from megatron_lite.config.neox_keys import canonical_key
from megatron_lite.utils.errors import UserError

_KEYS_OF_BOTH = {"device", "precision", "force_precision", "allow_tf32", "kernel_backends", "inference_batch_tokens"}


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a save folder (its newest step), or one step's")
    add_ema_argument(parser)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="a config key, such as device=cpu or precision=bfloat16; repeatable",
    )


def checkpoint_config(arguments: argparse.Namespace, own_keys: set[str], **flags: Any) -> NeoXArgs:
    """A config that loads the checkpoint. Only keys that the verb reads may be set."""
    flags["use_ema"] = arguments.ema or None
    overrides, allowed = dict(map(parse_override, arguments.overrides)), _KEYS_OF_BOTH | own_keys | set(flags)
    for key in overrides:
        if canonical_key(key.partition(".")[0]) not in allowed:
            raise UserError(f"--set {key} would have no effect. This verb reads: {', '.join(sorted(allowed))}")
    given = {key: value for key, value in flags.items() if value is not None}
    return load_config([], overrides | given | {"load": Checkpoint.open(arguments.checkpoint).path})


def check_writable(file: Path) -> None:
    """Before the work that would fill it."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        is_fine = os.access(file.parent, os.W_OK) and (file.is_file() or not file.exists())
    except OSError:
        is_fine = False
    if not is_fine:
        raise UserError(f"{file} cannot be written as a file. Name another")


def show(text: str, end: str = "\n") -> None:
    """Print at once. What the terminal's encoding lacks is written as an escape."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)

"""Show what a config amounts to: its size, memory, FLOPs and traffic. It needs no data, and allocates no model.

With --gpu or --memory it also estimates the time, and ranks the layouts that fit.
"""

import argparse
import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megatron_lite.cli.options import add_config_arguments, config_from, world_size
from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.inert_keys import point_out_inert_keys

_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=world_size, metavar="N", help="ranks; by default TP x PP x CP x EP")
    parser.add_argument("--gpu", metavar="NAME", help="plan for this GPU, such as H100, and not for this machine")
    parser.add_argument("--memory", type=_gibibytes, metavar="GIB", help="the memory of each GPU, such as 80")
    speed = parser.add_mutually_exclusive_group()
    speed.add_argument("--tokens-per-sec-per-gpu", type=_number, metavar="N", help="this config's measured speed")
    speed.add_argument("--measured", type=Path, metavar="LOG_DIR", help="scale the times to those of an earlier run")
    parser.add_argument(
        "--match-parameters", metavar="N", help="suggest a width and a depth with N parameters (160M), or a config's"
    )
    parser.add_argument("--match-flops", metavar="N", help="the same for N training FLOPs per token, or a config's")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    args = config_from(arguments)
    point_out_inert_keys(args.inert_keys().items())
    targets: dict[Any, str] = {"parameters": arguments.match_parameters, "flops_per_token": arguments.match_flops}
    match = {quantity: _target(text) for quantity, text in targets.items() if text is not None}

    from megatron_lite.planning import make_plan
    from megatron_lite.planning.text import plan_lines

    measured = arguments.measured or arguments.tokens_per_sec_per_gpu
    plan = make_plan(args, arguments.world_size, arguments.gpu, arguments.memory, measured=measured, match=match)
    if arguments.json:
        print(json.dumps(plan, indent=1))
    elif sys.stdout.isatty():  # where the config would scroll the answer away
        print(*plan_lines(plan), "", "To see the resolved config too, redirect this to a file or a pager.", sep="\n")
    else:
        print("\n".join(f"# {line}".rstrip() for line in plan_lines(plan)))  # so the whole is still a config
        print("\n" + yaml.safe_dump(plan["config"], sort_keys=False, default_flow_style=None, width=120), end="")


def _number(text: str) -> float:
    """Such as `1.4e9`, `1.4B` or `1,400,000,000`."""
    digits, suffix = text.strip().replace(",", "").upper(), 1.0
    if digits[-1:] in _SUFFIXES:
        digits, suffix = digits[:-1], _SUFFIXES[digits[-1]]
    with suppress(ValueError):
        if 0 < (number := float(digits) * suffix) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"expected a number above 0, such as 55000 or 160M, not '{text}'")


def _target(text: str) -> float | NeoXArgs:
    with suppress(argparse.ArgumentTypeError):
        return _number(text)
    try:
        return load_config(text)
    except ConfigError as error:
        raise ConfigError(f"A size to match is a number above 0, such as 160M, or a config. {error}") from None


def _gibibytes(text: str) -> float:
    """A card that is sold as 80 GB has 80 GiB, so every spelling means the same."""
    try:
        size = float(text.upper().removesuffix("B").removesuffix("I").removesuffix("G"))
    except ValueError:
        size = 0
    if not 0 < size < 1e9:
        raise argparse.ArgumentTypeError(f"expected a size in gigabytes, such as 80 or 80GB, not '{text}'")
    return size

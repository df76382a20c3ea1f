"""Show what a config amounts to: its size, memory, FLOPs and traffic. It needs no data, and allocates no model.

With --gpu or --memory it also estimates the time, and ranks the layouts that fit.
"""

import argparse
import json

import yaml

from megatron_lite.cli.options import add_config_arguments, config_from, world_size
from megatron_lite.utils.inert_keys import point_out_inert_keys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--world-size", type=world_size, metavar="N", help="ranks; by default those of one replica")
    parser.add_argument("--gpu", metavar="NAME", help="plan for this GPU, such as H100, and not for this machine")
    parser.add_argument("--memory", type=_gibibytes, metavar="GIB", help="the memory of each GPU, such as 80")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    args = config_from(arguments)
    point_out_inert_keys(args.inert_keys().items())

    from megatron_lite.planning import make_plan
    from megatron_lite.planning.text import plan_lines

    plan = make_plan(args, arguments.world_size, arguments.gpu, arguments.memory)
    if arguments.json:
        print(json.dumps(plan, indent=1))
        return
    print(yaml.safe_dump(plan["config"], sort_keys=False, default_flow_style=None, width=120))
    print("\n".join(f"# {line}".rstrip() for line in plan_lines(plan)))  # so the whole is still a config


def _gibibytes(text: str) -> float:
    """A card that is sold as 80 GB has 80 GiB, so every spelling means the same."""
    try:
        size = float(text.upper().removesuffix("B").removesuffix("I").removesuffix("G"))
    except ValueError:
        size = 0
    if not 0 < size < 1e9:
        raise argparse.ArgumentTypeError(f"expected a size in gigabytes, such as 80 or 80GB, not '{text}'")
    return size

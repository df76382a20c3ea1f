"""Show what a config amounts to, without data files and without allocating the model."""

import argparse
import json

import yaml

from megatron_lite.cli.options import add_config_arguments, config_from, positive_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument(
        "--world-size", type=positive_integer, metavar="N", help="ranks; by default those of one replica"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    args = config_from(arguments)

    from megatron_lite.planning import make_plan

    plan = make_plan(args, arguments.world_size)
    if arguments.json:
        print(json.dumps(plan, indent=1))
        return
    print(yaml.safe_dump(plan["config"], sort_keys=False, default_flow_style=None, width=120))
    print(f"# parameters       {plan['parameters']:,}")
    if plan["tokens_per_step"]:
        print(f"# tokens per step  {plan['tokens_per_step']:,} at world size {plan['world_size']}")

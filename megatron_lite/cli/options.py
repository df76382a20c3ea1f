"""The arguments that every verb with configs shares."""

import argparse
import os
from typing import Any

from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.config.limits import RANKS, Limit
from megatron_lite.config.loading import parse_override
from megatron_lite.config.section import whole_number_in
from megatron_lite.plugins.loading import load_plugins


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", nargs="+", metavar="CONFIG", help="a YAML file, or the name of a shipped one")
    parser.add_argument("-d", "--conf_dir", metavar="DIR", help="a folder to put in front of each CONFIG")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        dest="overrides",
        metavar="KEY=VALUE",
        help="override a key with a YAML value, as in --set optimizer.params.lr=3e-4; repeatable",
    )


def config_from(arguments: argparse.Namespace, **flags: Any) -> NeoXArgs:
    """The merged config. `flags` are keys that a verb has options for; those that are not None override the files."""
    load_plugins(arguments.plugins)
    overrides = overrides_from(arguments) | {key: value for key, value in flags.items() if value is not None}
    return load_config(in_conf_dir(arguments, arguments.configs), overrides)


def in_conf_dir(arguments: argparse.Namespace, names: list[str]) -> list[str]:
    return [os.path.join(arguments.conf_dir or "", name) for name in names]


def overrides_from(arguments: argparse.Namespace) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for key, value in map(parse_override, arguments.overrides):
        overrides.pop(key, None)  # so that it also comes after a block that was set in between
        overrides[key] = value
    return overrides


def add_ema_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ema", action="store_true", help="use the running average of the weights")


def positive_integer(text: str, limit: Limit | None = None) -> int:
    number = whole_number_in(text.strip())
    if isinstance(number, str) or number < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not '{text[:60]}'")
    if limit is not None and number > limit.most:
        raise argparse.ArgumentTypeError(limit.excess(number))
    return number


def world_size(text: str) -> int:
    return positive_integer(text, RANKS)

"""Show what a checkpoint, a save folder, token files or a data cache hold."""

import argparse
import json
from typing import get_args

from megatron_lite.config.data import TokenDtype


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with a checkpoint's whole config")
    parser.add_argument("--eod-id", type=int, metavar="ID", help="the token that ends documents in files with no index")
    parser.add_argument("--token-dtype", choices=get_args(TokenDtype), help="the type of a headerless file's ids")


def run(arguments: argparse.Namespace) -> None:
    from megatron_lite.surgery.inspection import inspect
    from megatron_lite.surgery.text import fact_lines

    facts = inspect(arguments.path, arguments.eod_id, arguments.token_dtype)
    print(json.dumps(facts, indent=1) if arguments.json else "\n".join(fact_lines(facts)))

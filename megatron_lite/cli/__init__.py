"""The command line. A verb is a module of this package with a docstring, `add_arguments(parser)` and `run(arguments)`.

Verbs import torch inside `run`, so that `--help` and mistakes in a config are answered at once.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Sequence

from megatron_lite import __version__
from megatron_lite.errors import TrainingError, UserError

VERBS = (
    "train",
    "preprocess",
    "batch",
    "plan",
    "verify",
    "report",
    "generate",
    "eval",
    "import",
    "export",
    "train-tokenizer",
    "swap-tokenizer",
    "doctor",
)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="megatron-lite", description="Config-driven language model pretraining.")
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    for name in [argv[0]] if argv and argv[0] in VERBS else VERBS:
        verb = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        description = verb.__doc__ or ""
        verb_parser = verbs.add_parser(name, help=description.splitlines()[0], description=description)
        verb_parser.set_defaults(run=verb.run)
        verb.add_arguments(verb_parser)
    arguments = parser.parse_args(argv)
    return exit_code_of(lambda: arguments.run(arguments))


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command. An error that explains itself is shown without a traceback."""
    try:
        code = command() or 0
        sys.stdout.flush()
        return code
    except (UserError, TrainingError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141

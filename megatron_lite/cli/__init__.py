"""The command line. A verb is a module of this package with a docstring, `add_arguments(parser)` and `run(arguments)`.

Verbs import torch inside `run`, so that `--help` and mistakes in a config are answered at once. This module
imports next to nothing, since Ctrl-C gives a traceback until `main` has begun.
"""

import sys

from megatron_lite.cli.exits import exit_code_of

VERBS = (
    "train",
    "preprocess",
    "preprocess-chat",
    "batch",
    "plan",
    "verify",
    "sweep",
    "report",
    "generate",
    "eval",
    "inspect",
    "average",
    "import",
    "export",
    "train-tokenizer",
    "swap-tokenizer",
    "doctor",
)


def main(argv: list[str] | None = None) -> int:
    return exit_code_of(lambda: _run(sys.argv[1:] if argv is None else list(argv)))


def _run(argv: list[str]) -> int | None:
    import importlib

    from megatron_lite import __version__
    from megatron_lite.cli.parser import Parser

    parser = Parser(prog="megatron-lite", description="Config-driven language model pretraining.")
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(required=True, metavar="VERB")
    chosen = argv[0].replace("_", "-") if argv else None
    for name in [chosen] if chosen in VERBS else VERBS:
        verb = importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
        description = verb.__doc__ or ""
        verb_parser = verbs.add_parser(name, help=description.splitlines()[0], description=description)
        verb_parser.set_defaults(run=verb.run)
        verb.add_arguments(verb_parser)
        verb_parser.add_plugin_option()
    arguments = verb_parser.read(argv[1:]) if chosen in VERBS else parser.parse_args(argv)
    if arguments.plugins and "configs" not in arguments:  # else with the config, where ranks report an error once
        from megatron_lite.plugins.loading import load_plugins

        load_plugins(arguments.plugins)
    exit_code: int | None = arguments.run(arguments)
    return exit_code

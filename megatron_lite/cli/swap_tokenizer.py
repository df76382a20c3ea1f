"""Give a checkpoint's model a new tokenizer, and initialise its embedding and head for it.

To train on, merge OUT/config.yml with a training config that has `load: OUT` and `finetune: true`.
"""

import argparse
from dataclasses import fields
from pathlib import Path

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.interop.tokenizer_swap.options import MATCHES, METHODS, NARROW_SPREAD, SwapOptions
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="a save folder (its newest step), or one step's folder")
    add("out", metavar="OUT", type=Path, help="a new or empty folder")
    add("--tokenizer", required=True, metavar="NEW", help="a file, folder or hub name")
    add("--eod-token", help="the token that ends a document, if the new tokenizer has no usual one")
    add("--method", required=True, choices=METHODS, help="how the new rows are made")
    add("--seed", type=int, help=f"for sampled rows and fastText (default: {SwapOptions.seed})")
    add(
        "--spread",
        type=float,
        help=f"sampled rows' deviation, over the old rows' (default: {NARROW_SPREAD} for focus and wechsel, else 1)",
    )
    add("--match", nargs="+", choices=MATCHES, help="heuristic, focus: which tokens count as shared (default: exact)")

    add = parser.add_argument_group("text: its beginning is scored before and after the swap").add_argument
    add("--text", nargs="+", metavar="FILE", help="text in the new language, in any text format of preprocess")
    add("--jsonl-key", metavar="KEY", help="the field or column to read (default: text, else content)")
    add("--no-score", action="store_true", help="do not print bits per byte, which loads the whole model")

    add = parser.add_argument_group("focus, with fastText trained on that text").add_argument
    add("--dimensions", type=int, help=f"of the vectors (default: {SwapOptions.dimensions})")
    add("--epochs", type=int, help=f"passes over the text (default: {SwapOptions.epochs})")
    add("--min-count", type=int, help=f"rarer tokens get no vector (default: {SwapOptions.min_count})")
    add("--workers", type=int, help="threads; with more than the default of 1, the result is not repeatable")

    add = parser.add_argument_group("ready vectors: fastText .bin models, or .vec text files").add_argument
    add("--token-vectors", type=Path, metavar="FILE", help="focus: vectors of the new tokenizer's tokens")
    add("--vectors", type=Path, metavar="FILE", help="focus, wechsel: vectors of the new language's words")
    add("--source-vectors", type=Path, metavar="FILE", help="wechsel: vectors of the old language's words")
    add("--dictionary", type=Path, metavar="FILE", help="wechsel: an old word and its translation on each line")


def run(arguments: argparse.Namespace) -> None:
    given = {each.name: getattr(arguments, each.name) for each in fields(SwapOptions)}
    given["match"] = arguments.match and tuple(arguments.match)
    options = SwapOptions(**{name: value for name, value in given.items() if value is not None})
    if not arguments.tokenizer.strip():
        raise UserError("--tokenizer is empty. Give a file, a folder or a hub name.")
    if options.text and options.method != "focus" and arguments.no_score:
        notice(f"with --no-score, --method {options.method} does not read --text")
    checkpoint = Checkpoint.open(arguments.checkpoint)

    from megatron_lite.data import load_tokenizer
    from megatron_lite.data.tokenizer_training import read_passages
    from megatron_lite.inference.bits_per_byte import bits_per_byte, first_passages
    from megatron_lite.interop.tokenizer_swap.swap import swap_tokenizer

    tokenizer = load_tokenizer(TokenizerConfig(vocab_file=arguments.tokenizer, eod_token=arguments.eod_token or None))
    is_scored = options.text and not arguments.no_score
    sample = first_passages(read_passages(options.text, options.jsonl_key)) if is_scored else []
    counts = swap_tokenizer(checkpoint, arguments.out, tokenizer, options)
    print(
        f"{arguments.out}: {counts.total():,} tokens, " + ", ".join(f"{n:,} {how}" for how, n in counts.items()),
        flush=True,
    )
    if sample:
        before, after = (bits_per_byte(each, sample) for each in (checkpoint.path, arguments.out))
        size = sum(len(passage.encode()) for passage in sample)
        print(f"Bits per byte on the text's first {size:,} bytes: {before:.3f} before, {after:.3f} after")

"""Learn a BPE tokenizer from a corpus.

It reports tokens per word on the corpus's first million characters. OUT can be named as vocab_file, or given to
swap-tokenizer.
"""

import argparse
from pathlib import Path

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice

SAMPLE_CHARACTERS = 1_000_000
FIXED_TOKENS = {"byte-level": 257, "sentencepiece": 260}  # the bytes, and the special tokens


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", type=Path, help="a new or empty folder")
    add("--input", required=True, nargs="+", help="files, folders, globs or URLs, in any text format of preprocess")
    add("--jsonl-key", metavar="KEY", help="the field or column to read (default: text, else content)")
    add("--type", choices=list(FIXED_TOKENS), default="byte-level", help="the kind of BPE (default: byte-level)")
    add("--vocab-size", type=int, default=32768, help="special tokens included (default: 32768)")
    add("--compare", metavar="TOKENIZER", help="a file, folder or hub name, whose tokens per word are also reported")


def run(arguments: argparse.Namespace) -> None:
    from megatron_lite.data import load_tokenizer
    from megatron_lite.data.tokenizer_training import (
        read_passages,
        tokens_per_word,
        train_byte_level,
        train_sentencepiece,
    )
    from megatron_lite.interop.output import new_folder

    size, fixed = arguments.vocab_size, FIXED_TOKENS[arguments.type]
    if not fixed < size <= 1 << 24:
        raise UserError(f"--vocab-size must be above {fixed}, for the bytes and special tokens, and at most {1 << 24}.")
    before = load_tokenizer(TokenizerConfig(vocab_file=arguments.compare)) if arguments.compare else None
    sample, characters = [], 0
    for passage in read_passages(arguments.input, arguments.jsonl_key):
        sample.append(passage)
        if (characters := characters + len(passage)) >= SAMPLE_CHARACTERS:
            break

    train = train_byte_level if arguments.type == "byte-level" else train_sentencepiece
    with new_folder(arguments.out) as scratch:
        train(read_passages(arguments.input, arguments.jsonl_key), size, scratch)
        after = load_tokenizer(TokenizerConfig(vocab_file=str(scratch)))
    if after.vocab_size < size:
        notice(f"the corpus gives only {after.vocab_size:,} of the {size:,} tokens that were asked for")
    for name, tokenizer in ((arguments.compare, before), (arguments.out, after)):
        if tokenizer is not None:
            print(f"{name}: {tokenizer.vocab_size:,} tokens, {tokens_per_word(tokenizer, sample):.3f} tokens per word")

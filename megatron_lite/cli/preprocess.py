"""Tokenise a corpus into the .bin/.idx files that training reads."""

import argparse
import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from megatron_lite.config.conditions import inert_keys
from megatron_lite.config.data import TokenDtype, TokenizerConfig, TokenizerType
from megatron_lite.utils.errors import DataError, UserError
from megatron_lite.utils.inert_keys import point_out_inert_keys
from megatron_lite.utils.notices import notice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("input").add_argument
    add_input_arguments(
        add, "fields or columns to read, each into its own output (default: text, else content, else input_ids)"
    )
    add(
        "--bad-shard-tolerance",
        type=_number(float, 0, 1),
        default=0.0,
        metavar="FRACTION",
        help="share of a manifest's shards that may be missing or damaged (default: 0)",
    )
    add(
        "--token-dtype",
        choices=get_args(TokenDtype),
        help="type of the ids in a headerless token file (default: from the files beside it, or from the ids)",
    )
    add(
        "--use-labels",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="drop the padding of ready ids, and write their labels and loss masks to PREFIX_labels_document",
    )

    add = parser.add_argument_group("tokenizer").add_argument
    add("--tokenizer-type", type=_tokenizer_type, choices=get_args(TokenizerType), help="default: by the files")
    add("--vocab-file", help="the tokenizer's file or folder, a Hugging Face model name or a tiktoken encoding")
    add("--merge-file", help="the BPE merges of GPT2BPETokenizer")
    add("--eod-token", help="the token that ends a document, if the tokenizer has no usual one")
    add("--bos-token", help="the token that begins a document, if the tokenizer has no usual one")
    add("--append-eod", action="store_true", help="end each document with the end-of-document token")
    add(
        "--prepend-bos",
        action=argparse.BooleanOptionalAction,
        help="begin each document with the BOS token (default: if the tokenizer.json adds it)",
    )
    add("--ftfy", action="store_true", help="repair mojibake with ftfy first")

    add_output_arguments(parser)


def add_input_arguments(add: Callable[..., object], about_keys: str) -> None:
    add("--input", required=True, nargs="+", help="files, folders, globs or URLs, separated by commas or spaces")
    add("--jsonl-keys", nargs="+", metavar="KEY", help=about_keys)
    add("--skip-bad-records", action="store_true", help="skip and count unusable records instead of stopping")


def input_names(arguments: argparse.Namespace) -> list[str]:
    return [name for given in arguments.input for name in _split_at_commas(given)]


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--output-prefix", required=True, help="writes PREFIX_<key>_document.bin and .idx")
    add("--dataset-impl", choices=("mmap",), default="mmap", help="the format; there is only this one")
    add("--workers", type=_number(int, 1), default=1, help="tokenising processes (default: 1)")
    add("--num-docs", type=_number(int, 1), help="how many documents to expect, for the progress bar")
    add("--log-interval", type=_number(int, 1), default=100, help="fewest documents between updates of the bar")


def run(arguments: argparse.Namespace) -> None:
    from megatron_lite.data.cache import Cache
    from megatron_lite.data.downloads import download
    from megatron_lite.data.encoding import Encoder
    from megatron_lite.data.preprocess import LABEL_TYPE, Pace, write_records
    from megatron_lite.data.readers import Reading, find_inputs, is_token_array, read_placed_records
    from megatron_lite.data.readers.records import LABELS_KEY
    from megatron_lite.data.readers.remote import is_url
    from megatron_lite.data.token_file import bin_and_idx
    from megatron_lite.data.tokenizers import load_tokenizer

    inputs = [path for name in input_names(arguments) for path in find_inputs(name)]
    keys = list(dict.fromkeys(arguments.jsonl_keys or [None]))
    if LABELS_KEY in keys and (arguments.append_eod or arguments.prepend_bos):
        raise UserError("Labels must stay in line with their tokens, so leave out --append-eod and --prepend-bos.")
    tokenizer = load_tokenizer(_tokenizer_config(arguments))
    encoder = Encoder(tokenizer, arguments.prepend_bos, arguments.append_eod, ftfy=arguments.ftfy)
    reading = Reading(
        keys,
        tokenizer.vocab_size,
        tokenizer.eod_id,
        arguments.skip_bad_records,
        arguments.bad_shard_tolerance,
        arguments.token_dtype,
        tokenizer.bos_id,
        arguments.use_labels,
    )
    inputs = [download([path], Cache(None))[0] if is_url(path) and is_token_array(path) else path for path in inputs]
    prefix = os.path.expanduser(arguments.output_prefix)
    outputs = {
        Path(f"{prefix}_{key or 'text'}_document"): LABEL_TYPE if key == LABELS_KEY else encoder.dtype for key in keys
    }
    labels = Path(f"{prefix}_{LABELS_KEY}_document")
    pace = Pace(arguments.workers, arguments.num_docs, arguments.log_interval)
    try:
        with sole_writer(next(iter(outputs)), [*outputs, labels]):
            records = read_placed_records(inputs, reading)
            writers = write_records(records, reading, encoder, outputs, labels, "The input", pace)
    except OSError as error:
        raise DataError(f"Cannot write {prefix}_*: {error.strerror}. Choose another --output-prefix.") from error
    if labels in writers.keys() - outputs.keys():
        notice(f"the input has labels or a loss mask; to train with them, set train_label_data_paths: [{labels}]")
    elif labels not in writers and bin_and_idx(labels)[1].exists():
        notice(f"{labels} is from an earlier run, and may not belong to these tokens")
    for output, writer in writers.items():
        print(f"{output}: {writer.documents:,} documents, {writer.token_count:,} tokens")


@contextmanager
def sole_writer(first: Path, outputs: list[Path]) -> Iterator[None]:
    """Keep two runs from mixing their files, and clear away what a killed run left."""
    from filelock import FileLock, Timeout

    first.parent.mkdir(parents=True, exist_ok=True)
    lock = first.with_name(f".{first.name}.lock")
    try:
        with FileLock(lock, blocking=False):
            for output in outputs:
                for abandoned in output.parent.glob(f".{glob.escape(output.name)}.*.partial"):
                    abandoned.unlink()
            yield
    except Timeout as error:
        raise DataError(f"Another preprocess is writing {first}. Wait for it, or change --output-prefix.") from error


def _tokenizer_config(arguments: argparse.Namespace) -> TokenizerConfig:
    if not arguments.vocab_file and arguments.tokenizer_type not in ("CharLevelTokenizer", "HFGPT2Tokenizer"):
        raise UserError(
            "Name a tokenizer: --vocab-file with a tokenizer.json, a folder or a Hugging Face model name such as "
            "EleutherAI/pythia-160m, or --tokenizer-type CharLevelTokenizer."
        )
    given = {key: getattr(arguments, key, None) for key in TokenizerConfig.model_fields}
    if not arguments.vocab_file:
        given["merge_file"] = None
    config = TokenizerConfig(**{key: value for key, value in given.items() if value and value.strip()})
    point_out_inert_keys(inert_keys(config))
    return config


def _split_at_commas(given: str) -> list[str]:
    return [given] if os.path.exists(given) else [name.strip() for name in given.split(",") if name.strip()]


def _tokenizer_type(text: str) -> str:
    return next((name for name in get_args(TokenizerType) if name.lower() == text.lower()), text)


def _number(kind: Callable[[str], float], lowest: float, highest: float = float("inf")) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not lowest <= kind(text) <= highest:
            limits = f"at least {lowest}" if highest == float("inf") else f"from {lowest} to {highest}"
            raise argparse.ArgumentTypeError(f"must be {limits}")
        return kind(text)

    return number

"""From a path in the config to checked token files: where they lie, or by way of the cache if the data is raw."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from os.path import exists
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.config.data import DataConfig
from megatron_lite.data import demo
from megatron_lite.data.cache import Cache
from megatron_lite.data.chat.sources import open_if_conversations
from megatron_lite.data.encoding import Encoder
from megatron_lite.data.fingerprints import digest_of_file
from megatron_lite.data.inputs import Inputs, checked_source, origin_of_tokens
from megatron_lite.data.preprocess import write_records
from megatron_lite.data.readers import (
    Reading,
    Record,
    is_plain_text,
    is_token_array,
    read_placed_records,
    reading_of,
)
from megatron_lite.data.readers.arrays import ArrayFile, open_array
from megatron_lite.data.readers.finding import labels_beside
from megatron_lite.data.source import Source
from megatron_lite.data.token_file import TokenFile
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.files import write_text_atomically
from megatron_lite.utils.notices import notice

_READERS_VERSION = 2  # raise it when the same raw data gives other tokens or labels


def open_source(given: str, data: DataConfig, tokenizer: Tokenizer, vocab_size: int, labels: bool) -> Source:
    found = Inputs.find(given, data)
    name, inputs, cache = found.name, found.paths, found.cache
    reading = Reading(
        [data.jsonl_key],
        tokenizer.vocab_size,
        tokenizer.eod_id,
        token_dtype=data.token_dtype,
        bos_id=tokenizer.bos_id,
        use_labels=data.use_labels,
    )
    if all(map(is_token_array, inputs)):
        with reading_of(name):
            arrays = [open_array(path, reading) for path in inputs]
            if not any(array.is_raw for array in arrays):
                return _in_place(name, arrays, reading, cache, data, vocab_size, labels)
    if labels:
        raise DataError(f"The labels {name} are not a .bin/.idx pair. Write them with preprocess --jsonl-keys.")

    if conversations := open_if_conversations(found, data, tokenizer, vocab_size):
        return conversations
    key = [*found.content(), data.jsonl_key, data.token_dtype, data.use_labels]
    records = partial(read_placed_records, inputs, reading)
    source = _tokenised(name, key, records, reading, cache, data, tokenizer, vocab_size)
    return replace(source, raw_files=found.raw_files, is_plain_text=all(map(is_plain_text, inputs)))


def open_demo_source(data: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Source:
    files, cache = demo.demo_files(), Cache(data.data_cache_dir)

    def records() -> list[tuple[str, Record]]:
        return [(demo.NAME, (text,)) for text in demo.demo_documents(files)]

    reading = Reading([None], tokenizer.vocab_size, tokenizer.eod_id, met={"text"})
    content = [digest_of_file(file) for file in files]
    return _tokenised(demo.NAME, content, records, reading, cache, data, tokenizer, vocab_size)


def _in_place(
    name: str,
    arrays: Sequence[ArrayFile],
    reading: Reading,
    cache: Cache,
    data: DataConfig,
    vocab_size: int,
    labels: bool,
) -> Source:
    """Only the documents' lengths are copied, and not even those of a single `.bin`/`.idx` pair."""
    shards, paths = [array.tokens for array in arrays], [path for array in arrays for path in array.paths]

    def index() -> list[np.ndarray]:
        lengths = np.concatenate([array.lengths(reading.eod_id, reading.bos_id) for array in arrays])
        return [lengths, lengths.cumsum(dtype=np.int64) - lengths]

    key: list[Any] = [reading.eod_id, reading.bos_id, [shard.dtype.str for shard in shards], list(map(_version, paths))]
    if len(arrays) == 1 and "index" in arrays[0].beside:
        file, key = TokenFile.open(paths[0].with_suffix("")), []
    else:
        lengths, starts = cache.arrays_about_files(paths, 2, index, f"Finding the documents of {name}", key)
        file = TokenFile.of_shards(Path(name), shards, lengths, starts)
    source = checked_source(name, file, cache, data, vocab_size, labels, key)

    is_one_text = all(array.is_unmarked for array in arrays) and len(file) <= len(arrays) + (file.token_count >> 30)
    if is_one_text:
        notice(f"{name} has no end-of-document token ({reading.eod_id}) between its tokens, so it is read as one text")
    if data.use_labels and not labels and (unused := labels_beside(str(paths[0]))) and exists(unused):
        notice(f"all of {name} is learned; to use the labels in {unused}, set train_label_data_paths")
    return replace(
        source,
        labels=file.masked_labels(),
        raw_files=frozenset(shard.file.path.resolve() for shard in shards),
        is_plain_text=is_one_text,
        inert_keys=_inert_keys(reading.met, data),
    )


def _version(path: Path) -> list[int]:
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _tokenised(
    name: str,
    content: object,
    records: Callable[[], Iterable[tuple[str, Record]]],
    reading: Reading,
    cache: Cache,
    data: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
) -> Source:
    rows_stay_whole = data.pack_impl == "prepacked"
    encoder = Encoder(tokenizer, data.prepend_bos, data.append_eod, mark_ids=not rows_stay_whole)

    def build(prefix: Path) -> None:
        written = write_records(records(), reading, encoder, {prefix: encoder.dtype}, Path(f"{prefix}-labels"), name)
        summary = {"has_labels": len(written) > 1, "met": sorted(reading.met), "remarks": reading.remarks}
        write_text_atomically(Path(f"{prefix}.json"), json.dumps(summary))

    def load(prefix: Path) -> tuple[TokenFile, TokenFile | None, dict[str, Any]]:
        summary = json.loads(Path(f"{prefix}.json").read_bytes())
        return (
            TokenFile.open(prefix),
            TokenFile.open(Path(f"{prefix}-labels")) if summary["has_labels"] else None,
            summary,
        )

    key = [content, tokenizer.fingerprint, data.prepend_bos, data.append_eod, rows_stay_whole, _READERS_VERSION]
    about = origin_of_tokens(name, tokenizer)
    file, labels, summary = cache.fetch("tokens", key, load, build, f"Tokenising {name}", about)
    for remark in summary["remarks"]:
        notice(remark)
    source = checked_source(name, file, cache, data, vocab_size)
    if labels is not None:
        notice(f"{name} has labels or a loss mask, so only the tokens that they name are learned (see use_labels)")
        source = source.with_labels(
            checked_source(f"the labels of {name}", labels, cache, data, vocab_size, labels=True)
        )
    return replace(source, inert_keys=_inert_keys(set(summary["met"]), data))


def _inert_keys(met: set[str], data: DataConfig) -> dict[str, str]:
    """The keys that made no difference to a dataset, given what its readers met, each with the reason."""
    inert = {"chat_loss": "the data has no conversations"}
    if "text" not in met and ("ids" not in met or data.pack_impl == "prepacked"):
        kind = "prepacked rows" if "ids" in met else "token files"
        inert |= dict.fromkeys(("prepend_bos", "append_eod"), f"{kind} are read as they are")
    if "fields" not in met:
        inert["jsonl_key"] = "the data has no fields or columns"
    if "labels" not in met:
        inert["use_labels"] = "the data has no labels or masks of its own"
    if "headerless" not in met:
        inert["token_dtype"] = "the data has no headerless token file"
    return inert

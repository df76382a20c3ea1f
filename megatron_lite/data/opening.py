"""From a path in the config to checked token files, by way of the cache if the data is raw."""

import glob
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from os.path import exists
from pathlib import Path

from megatron_lite.config.data import DataConfig
from megatron_lite.data import demo
from megatron_lite.data.cache import Cache, long_phase
from megatron_lite.data.encoding import Encoder
from megatron_lite.data.fingerprints import digest_of_file
from megatron_lite.data.preprocess import write_records
from megatron_lite.data.readers import Reading, Record, files_behind, find_inputs, is_plain_text, read_records
from megatron_lite.data.source import Source, check_ids
from megatron_lite.data.token_file import FileSummary, TokenFile, bin_and_idx
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError


def open_source(name: str, data: DataConfig, tokenizer: Tokenizer, vocab_size: int, labels: bool) -> Source:
    if "://" in name:
        raise DataError("A data path is a URL, and training reads only local files. Run preprocess on that URL first.")
    if (prefix := _token_file_prefix(name)) is not None:
        cache = Cache(data.data_cache_dir, prefix.parent)
        return _checked(name, TokenFile.open(prefix), cache, data, vocab_size, labels)
    if labels:
        raise DataError(f"The labels {name} are not a .bin/.idx pair. Write them with preprocess --jsonl-keys.")

    inputs = find_inputs(name)
    files = [file for path in inputs for file in files_behind(path)]
    cache = Cache(data.data_cache_dir, Path(inputs[0]).parent)
    try:
        content = cache.about_files(files, lambda: [digest_of_file(file) for file in files], f"Fingerprinting {name}")
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}, a file of {name}: {error.strerror}.") from error
    reading = Reading(keys=[data.jsonl_key], vocab_size=tokenizer.vocab_size, eod_id=tokenizer.eod_id)
    key = [content, [Path(path).suffixes for path in inputs], data.jsonl_key]
    file = _tokenised(name, key, partial(read_records, inputs, reading), cache, data, tokenizer)
    source = _checked(name, file, cache, data, vocab_size)
    return replace(source, raw_files=frozenset(map(Path.resolve, files)), is_plain_text=all(map(is_plain_text, inputs)))


def open_demo_source(data: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Source:
    files, cache = demo.demo_files(), Cache(data.data_cache_dir)

    def records() -> list[Record]:
        return [(text,) for text in demo.demo_documents(files)]

    file = _tokenised(demo.NAME, [digest_of_file(file) for file in files], records, cache, data, tokenizer)
    return _checked(demo.NAME, file, cache, data, vocab_size)


def _token_file_prefix(name: str) -> Path | None:
    """The prefix that a name stands for, given with or without its extension; None if it names raw data."""
    bare = name.removesuffix(".bin") if name.endswith(".bin") else name.removesuffix(".idx")
    for prefix in (Path(name), Path(bare)):
        if all(map(exists, bin_and_idx(prefix))):
            return prefix
    if name.endswith(".bin") and exists(f"{name}.idx"):
        return None  # a headerless file with its document starts
    if (name != bare or not exists(name)) and any(map(exists, bin_and_idx(Path(bare)))):
        return Path(bare)  # half a pair: opening it names the missing half
    if not exists(name) and (meant := sorted(glob.glob(f"{glob.escape(name)}_*_document.idx"))):
        raise DataError(f"{name} does not exist. Did you mean {meant[0].removesuffix('.idx')}?")
    return None


def _tokenised(
    name: str,
    content: object,
    records: Callable[[], Iterable[Record]],
    cache: Cache,
    data: DataConfig,
    tokenizer: Tokenizer,
) -> TokenFile:
    rows_stay_whole = data.pack_impl == "prepacked"
    encoder = Encoder(tokenizer, data.prepend_bos, data.append_eod, mark_ids=not rows_stay_whole)

    def build(prefix: Path) -> None:
        write_records(records(), encoder, {prefix: encoder.dtype}, name)

    key = [content, tokenizer.fingerprint, data.prepend_bos, data.append_eod, rows_stay_whole]
    return cache.fetch("tokens", key, TokenFile.open, build, f"Tokenising {name}")


def _checked(
    name: str, file: TokenFile, cache: Cache, data: DataConfig, vocab_size: int, labels: bool = False
) -> Source:
    paths = [each.path for each in file.files]
    survey = FileSummary(
        *cache.about_files(paths, lambda: list(file.survey()), f"Checking {name}", FileSummary._fields)
    )
    file.expect(survey)
    check_ids(name, 0 if labels else survey.lowest_id, survey.highest_id, vocab_size)
    if data.mmap_warmup:
        with long_phase(f"Reading {name} into the page cache"):
            file.warm_up()
    return Source(name, file, survey.fingerprint, cache)

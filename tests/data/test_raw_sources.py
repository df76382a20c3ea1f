"""Raw data named in the config, and the caches."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from filelock import FileLock

from megatron_lite.data import cache
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notices_so_far
from megatron_lite.utils.phases import current_phase

LARGE = 300_000  # samples: enough for the order to be cached


def documents_of(opened, count, split="train"):
    rows = opened.stream(split, count).rows(0, count)
    lengths = 1 + (rows.targets >= 0).sum(axis=1)
    return sorted(bytes(row[:length].tolist()) for row, length in zip(rows.tokens, lengths, strict=True))


def cached(folder=".megatron-lite"):
    return {path.name: path.stat().st_ino for path in Path(folder).iterdir() if path.suffix not in (".lock", ".about")}


def test_raw_data_is_tokenised_once_and_again_when_it_changes(corpus, write_jsonl):
    keys = {"train_data_paths": "a.jsonl", "pack_impl": "unpacked"}
    write_jsonl("a.jsonl", ["one", "two"])
    assert documents_of(corpus(**keys), 2) == [b"one\0", b"two\0"]
    before = cached()
    assert documents_of(corpus(**keys), 2) == [b"one\0", b"two\0"]
    assert cached() == before

    write_jsonl("a.jsonl", ["uno", "two"])
    assert documents_of(corpus(**keys), 2) == [b"two\0", b"uno\0"]


def test_each_option_of_raw_data_has_its_own_cache_entry(corpus):
    Path("a.jsonl").write_text(json.dumps({"text": "one", "title": "two"}))
    keys = {"train_data_paths": "a.jsonl", "pack_impl": "unpacked"}
    assert documents_of(corpus(**keys), 1) == [b"one\0"]
    assert documents_of(corpus(**keys, append_eod=False), 1) == [b"one"]
    assert documents_of(corpus(**keys, jsonl_key="title"), 1) == [b"two\0"]
    assert documents_of(corpus(**keys, tokenizer={"eod_token": "$"}), 1) == [b"one$"]
    assert documents_of(corpus(**keys, tokenizer={"bos_token": "^"}), 1) == [b"one\0"]
    assert documents_of(corpus(**keys, tokenizer={"bos_token": "^"}, prepend_bos=True), 1) == [b"^one\0"]


def test_ready_rows_get_no_extra_token(corpus, write_jsonl):
    write_jsonl("a.jsonl", [[1, 2, 3]], key="input_ids")
    assert documents_of(corpus(train_data_paths="a.jsonl", pack_impl="unpacked"), 1) == [b"\1\2\3\0"]
    assert documents_of(corpus(train_data_paths="a.jsonl", pack_impl="prepacked"), 1) == [b"\1\2\3"]


def test_weighted_sources_of_chunks(corpus, write_jsonl):
    for n in range(3):
        write_jsonl(f"web/web.chunk.{n:02}.jsonl", [f"web {n}"])
    write_jsonl("web/web.val.jsonl", ["held out"])
    write_jsonl("code/code.chunk.00.jsonl", ["code"], key="content")
    keys = {"train_data_weights": [75, 25], "valid_data_paths": "*/*.val.jsonl", "pack_impl": "unpacked"}

    opened = corpus(train_data_paths=["web/*.chunk.*.jsonl", "code"], **keys)

    assert documents_of(opened, 4) == [b"code\0", b"web 0\0", b"web 1\0", b"web 2\0"]
    assert documents_of(opened, 1, "valid") == [b"held out\0"]
    assert not any("held out" in text for text in notices_so_far())
    corpus(train_data_paths=["web", "code"], **keys)
    assert "web.val.jsonl is held out, but training reads it too" in notices_so_far()[-1]


def test_one_text_file_is_split_by_tokens(corpus):
    Path("book.txt").write_text("aaaaaabbc")
    opened = corpus(data_path="book.txt", split="6,2,2", pack_impl="unpacked")
    assert [documents_of(opened, 1, split) for split in ("train", "valid", "test")] == [[b"aaaaaa"], [b"bb"], [b"c\0"]]


def test_the_demo_corpus_is_the_standard_library(corpus):
    opened = corpus(seq_length=64, vocab_size=512)
    described = json.loads(json.dumps(opened.describe()))
    assert described["train"][0]["tokens"] > 2_000_000
    assert described["test"][0]["documents"] > 0
    library = b"".join(path.read_bytes() for path in Path(os.__file__).parent.glob("*.py"))
    for row in opened.stream("valid", 20).rows(0, 20).tokens.tolist():
        assert all(part.strip() in library for part in bytes(row).split(b"\0"))


def test_a_cached_order_is_reused_rebuilt_if_damaged_and_never_stale(corpus, write_pair, numbered):
    def rows(**keys):
        return corpus(data_path="a", **keys).stream("train", LARGE).rows(0, 5).tokens.tolist()

    write_pair("a", numbered(50))
    expected, before = rows(), cached()
    assert len(before) == 3
    assert (rows(), cached()) == (expected, before)

    damaged = Path(".megatron-lite", min(before))
    damaged.write_bytes(damaged.read_bytes()[:200])
    assert rows() == expected

    assert rows(split="1,1") == rows(split="1,1", data_cache_dir="fresh") != expected
    write_pair("a", numbered(50, seed=1))
    assert rows() == rows(data_cache_dir="fresh") != expected
    assert len(cached("fresh")) == 6


def test_a_remembered_summary_is_dropped_when_the_file_is_touched(corpus, write_pair, monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)
    write_pair("a", [[1, 2]])
    os.utime("a.bin", (1, 1))
    corpus(data_path="a", vocab_size=10)
    write_pair("a", [[1, 20]])
    with pytest.raises(DataError, match="token id 20"):
        corpus(data_path="a", vocab_size=10)


def test_caches_go_elsewhere_when_the_data_folder_cannot_be_written(corpus, write_jsonl):
    write_jsonl("data/a.jsonl", ["one"])
    Path("data/.megatron-lite").touch()  # unlike permissions, this stops root too
    assert documents_of(corpus(train_data_paths="data/a.jsonl", pack_impl="unpacked"), 1) == [b"one\0"]
    assert len(cached("user-cache/data")) == 3
    assert "data caches go to" in notices_so_far()[0]
    with pytest.raises(DataError, match="Set data_cache_dir"):
        corpus(train_data_paths="data/a.jsonl", data_cache_dir="data/a.jsonl/cache")


def test_a_rank_waits_for_the_builder_in_a_phase_without_time_limit():
    def fetch():
        return cache.Cache("cache").fetch("entry", "key", Path.read_text, lambda path: path.write_text("ours"), "Busy")

    fetch()
    (entry,) = (Path("cache", name) for name in cached("cache"))
    entry.unlink()
    before, results = current_phase(), []
    waiter = threading.Thread(target=lambda: results.append(fetch()))
    with FileLock(f"{entry}.lock"):
        waiter.start()
        while waiter.is_alive() and current_phase().name != "Busy":
            waiter.join(0.01)
        assert not current_phase().bounded
        entry.write_text("theirs")
    waiter.join()
    assert results == ["theirs"]
    assert (current_phase().name, current_phase().bounded) == (before.name, before.bounded)


@pytest.mark.slow
def test_ranks_that_start_together_agree_and_need_no_torch(write_jsonl, prose):
    write_jsonl("a.jsonl", prose)
    program = f"""
import sys
from megatron_lite.config.data import DataConfig, TokenizerConfig
from megatron_lite.data import load_tokenizer, open_corpus
tokenizer = load_tokenizer(TokenizerConfig(), demo=True)
corpus = open_corpus(DataConfig(data_path="a.jsonl"), tokenizer, seq_length=8, vocab_size=512, seed=1)
print(corpus.stream("train", {LARGE}).rows(0, 4).tokens.tolist())
assert "torch" not in sys.modules
"""
    ranks = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) for _ in range(3)]
    assert len({rank.communicate()[0] for rank in ranks}) == 1
    assert [rank.returncode for rank in ranks] == [0, 0, 0]
    assert len(cached()) == 6

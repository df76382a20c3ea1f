import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tokenizers
import zstandard

from megatron_lite.cli import main
from megatron_lite.data import encoding, limits
from megatron_lite.data import preprocess as pipeline
from megatron_lite.data.readers import text as text_reader

TEXTS = ["plain", "line\u2028separator\x85and\ttab", "日本語 русский 🙂", "two\r\nlines"]
EXPECTED = [list(text.encode()) for text in TEXTS]
CLEAN = "".join(json.dumps({"id": n, "text": text}, ensure_ascii=False) + "\n" for n, text in enumerate(TEXTS))
BYTES = CLEAN.encode()
FRONT = Path(__file__).parents[2] / "tools" / "preprocess_data.py"

SAME_CORPUS = {
    "clean.jsonl": BYTES,
    "escaped.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode(),
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "joined-boms.jsonl": b"".join(b"\xef\xbb\xbf" + line for line in BYTES.splitlines(keepends=True)),
    "utf16.jsonl": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf16be.jsonl": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf32.jsonl": CLEAN.encode("utf-32"),
    "crlf.jsonl": BYTES.replace(b"\n", b"\r\n"),
    "cr.jsonl": BYTES.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n" + BYTES.replace(b"\n", b"\n \t\n\n"),
    "no-last-newline.jsonl": BYTES[:-1],
    "empty-text.jsonl": b'{"text": ""}\n' + BYTES,
    "other-key-twice.jsonl": BYTES.replace(b'"id"', b'"id": 0, "id"'),
    "content.ndjson": BYTES.replace(b'"text"', b'"content"'),
    "UPPER, with [odd] name.JSON": BYTES,
    "a.jsonl.gz": gzip.compress(BYTES[:30]) + gzip.compress(BYTES[30:]),
    "a.jsonl.zst": zstandard.compress(BYTES[:30]) + zstandard.compress(BYTES[30:]),
    "a.jsonl.xz": lzma.compress(BYTES),
    "a.jsonl.bz2": bz2.compress(BYTES),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0size" + zstandard.compress(BYTES),
    "padded.jsonl.gz": gzip.compress(BYTES) + bytes(512),
    "a.jsonl.zstd": zstandard.compress(BYTES),
    "packed-but-not-named-so.jsonl": gzip.compress(BYTES),
    "utf16-without-a-mark.jsonl": CLEAN.encode("utf-16-le"),
    "array.json": json.dumps([{"text": text} for text in TEXTS]).encode(),
    "indented-array.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "as-jq-prints-it.jsonl": "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS).encode(),
    "unpacked-by-the-browser.jsonl.gz": BYTES,
}

BAD_LINES = {
    b'{"text": "cut': "not one line of JSON",
    b'{"text": "a"} {"text": "b"}': "not one line of JSON",
    b'{"text": "raw\ttab"}': "control character",
    '{"text":\xa0"a"}'.encode(): "column 9, which is NO-BREAK SPACE",
    b"// exported on Monday": "a comment at column 1",
    b"```json": "a code fence at column 1",
    b'{"text": "a", }': "comma before",
    b'{"text": [1, 2.5]}': "'text' holds 2.5",
    b'{"body": "a"}': "no key 'text' (it has 'body'",
    b'{"content": "a"}': "no key 'text'",
    b'{"text": null}': "'text' is null",
    b'{"text": 5}': "'text' is 5",
    b'{"text": ["a", "b"]}': "not text or a list of token ids",
    b'{"text": [1, true]}': "not text or a list of token ids",
    b'{"text": [1, 512]}': "token id 512",
    b'{"text": [-1]}': "token id -1",
    b'{"text": [99999999999999999999999]}': "token id 99999999999999999999999",
    b'{"text": "a", "text": "b"}': "given twice",
    b'{"text": "caf\xe9"}': "not UTF-8",
    b'{"text": "\\ud83d"}': "surrogate",
    b'"text"': "not a JSON object",
    b"[" * 100_000: "nested too deeply",
}


@pytest.mark.parametrize("name", SAME_CORPUS)
def test_a_corpus_as_people_save_it(preprocess, name):
    Path(name).write_bytes(SAME_CORPUS[name])
    assert preprocess(name) == EXPECTED


@pytest.mark.parametrize("line", BAD_LINES, ids=lambda line: line[:30].decode(errors="replace"))
def test_a_bad_record_is_refused_with_file_and_line(refusal, line):
    Path("a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")
    message = refusal("a.jsonl")
    assert "a.jsonl, line 3: " in message
    assert BAD_LINES[line] in message


def test_bad_records_can_be_skipped_and_are_counted(preprocess, capsys):
    Path("a.jsonl").write_bytes(BYTES + b"\n".join(BAD_LINES) + b"\n" + BYTES)
    assert preprocess("a.jsonl", "--skip-bad-records") == EXPECTED * 2
    output = capsys.readouterr()
    assert f"skipped {len(BAD_LINES)} bad records" in output.err
    assert output.out == f"out/x_text_document: 8 documents, {2 * sum(map(len, EXPECTED))} tokens\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.gz", gzip.compress(BYTES)[:-5], "Cannot read a.jsonl.gz"),
        ("a.jsonl.zst", zstandard.compress(BYTES)[:-1], "ended before the end"),
        ("a.jsonl.xz", lzma.compress(BYTES)[:-5], "Cannot read a.jsonl.xz"),
        ("a.txt", CLEAN.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.json", b'[\n {"text": "a"},\n\n {"text": "b"}\n {"text": "c"}\n]', "in line 5, Expecting ','"),
        ("a.json", json.dumps([{"text": "a"}]).encode()[:-1], "neither one JSON value nor a record on each line"),
        ("a.jsonl", b"\n", "holds no document"),
        ("a.jsonl.zst", b"", "before the header"),
        ("a.jsonl.gz", b"\x1f", "before the header"),
        ("a.csv", b"text\n", "does not tell its format"),
    ],
    ids=range(10),
)
def test_an_unusable_file_is_refused_even_when_records_may_be_skipped(refusal, name, content, message):
    Path(name).write_bytes(content)
    assert message in refusal(name, "--skip-bad-records")


def test_a_text_file_is_one_document(preprocess, refusal):
    Path("a.txt").write_bytes("é\r\n\r\nb\r\n".encode("utf-8-sig"))
    Path("b.txt.gz").write_bytes(gzip.compress("é\n".encode("utf-16")))
    assert preprocess("a.txt,b.txt.gz", "--append-eod") == [list("é\n\nb\n\0".encode()), list("é\n\0".encode())]
    Path("c.txt").write_bytes("a\né".encode("latin-1"))
    assert "c.txt, line 2: the bytes are not UTF-8" in refusal("c.txt")


def test_text_that_begins_like_bzip2(preprocess):
    Path("a.txt").write_text("BZh9 is its magic")
    assert preprocess("a.txt") == [list(b"BZh9 is its magic")]


def test_empty_documents_and_files_are_counted(preprocess, write_jsonl, capsys):
    write_jsonl("a.jsonl", ["", "a", ""])
    write_jsonl("b.jsonl", [])
    assert preprocess("*.jsonl") == [[97]]
    assert capsys.readouterr().err.split("notice: ")[1:] == [
        "skipped 2 empty documents, first:\n  a.jsonl, line 1\n  a.jsonl, line 3\n",
        "skipped 1 empty files, first:\n  b.jsonl\n",
    ]


def test_a_text_that_the_tokenizer_fails_on_is_a_bad_record(preprocess, write_jsonl, capsys):
    failing = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<|endoftext|>": 0, "a": 1}, unk_token="absent"))
    failing.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    failing.save("tokenizer.json")
    write_jsonl("a.jsonl", ["a", "a b", "a a"])
    assert main(["preprocess", "--input", "a.jsonl", "--output-prefix", "x", "--vocab-file", "tokenizer.json"]) == 2
    assert "a.jsonl, line 2: " in capsys.readouterr().err
    assert preprocess("a.jsonl", "--vocab-file", "tokenizer.json", "--skip-bad-records") == [[1], [1, 1]]


def test_records_beyond_the_limits(preprocess, refusal, write_jsonl, bpe_folder, monkeypatch, capsys):
    monkeypatch.setattr(limits, "_memory", lambda: 16_000)
    monkeypatch.setattr(encoding, "_PIECE", 20)
    monkeypatch.setattr(text_reader, "MOST_BLANK_LINES", 10)
    write_jsonl("a.jsonl", ["a" * 988, "b" * 5000, "c"])
    assert "a.jsonl, line 2: the line has more than 1,000 characters" in refusal("a.jsonl")
    assert preprocess("a.jsonl", "--skip-bad-records") == [[97] * 988, [99]]
    assert len(preprocess("a.jsonl", "--skip-bad-records", "--vocab-file", str(bpe_folder))) == 1
    assert "a.jsonl, line 1: 988 characters in a row have no place" in capsys.readouterr().err
    Path("a.txt.gz").write_bytes(gzip.compress(b"a\n" * 501))
    assert "a.txt.gz: a text file is one document, and this process has memory for 1,000" in refusal("a.txt.gz")
    Path("a.json").write_text(json.dumps([{"text": "a"}] * 99, indent=1))
    assert "too large to read at once" in refusal("a.json")
    Path("a.jsonl").write_text("[1]" + "\n" * 12)
    assert "more than 10 blank lines after line 1" in refusal("a.jsonl")


@pytest.mark.slow
@pytest.mark.wide
def test_a_line_of_64_gigabytes_is_refused_under_a_cap_of_6():
    Path("a.jsonl.zst").write_bytes(zstandard.compress(b'{"text": "') + zstandard.compress(b"a" * 2**26) * 1024)
    arguments = ["--input", "a.jsonl.zst", "--output-prefix", "x", "--tokenizer-type", "CharLevelTokenizer"]
    capped = ["sh", "-c", 'ulimit -v 6000000 && exec "$@"', "sh", sys.executable, FRONT, *arguments]
    done = subprocess.run(capped, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert done.stderr.startswith("error: a.jsonl.zst, line 1: the line has more than 268,435,456 characters")


def test_folders_globs_and_lists(preprocess, refusal, write_jsonl, capsys):
    for name in ("data/b", "data/a", "data/inner/c", "data/.hidden"):
        write_jsonl(f"{name}.jsonl", [name[-1]])
    Path("data/README.md").write_text("The card.")
    assert preprocess("data") == [[97], [98], [99]]
    assert "1 of the 4 files in data are not read as data, such as data/README.md" in capsys.readouterr().err
    assert preprocess("data/**/*.jsonl") == [[97], [98], [99]]
    assert preprocess("data/b.jsonl,data/inner", "data/a.jsonl") == [[98], [99], [97]]
    assert "data/*.txt does not exist" in refusal("data/a.jsonl,data/*.txt")


def test_each_key_has_its_own_output(preprocess, read_pair, refusal):
    Path("a.jsonl").write_text('{"input_ids": [1, 2], "labels": [-100, 2], "title": "a"}')
    keys = ["--jsonl-keys", "input_ids", "labels", "title"]
    assert preprocess("a.jsonl", *keys, key="input_ids") == [[1, 2]]
    assert (read_pair("out/x_labels_document"), read_pair("out/x_title_document")) == ([[-100, 2]], [[97]])
    assert "Labels must stay in line" in refusal("a.jsonl", *keys, "--append-eod")


def test_bos_and_eod(preprocess, refusal, write_jsonl, bpe_folder):
    write_jsonl("a.jsonl", ["the object is encoded as a string"])
    ids = (
        tokenizers.Tokenizer.from_file(str(bpe_folder / "tokenizer.json"))
        .encode("the object is encoded as a string")
        .ids
    )
    plain, with_bos = (["a.jsonl", "--vocab-file", str(folder)] for folder in (bpe_folder, bpe_folder / "with_bos"))
    assert preprocess(*plain) == preprocess(*with_bos, "--no-prepend-bos") == [ids]
    assert preprocess(*with_bos) == preprocess(*with_bos, "--prepend-bos") == [[1, *ids]]
    assert preprocess(*plain, "--prepend-bos", "--append-eod") == [[1, *ids, 2]]
    assert preprocess(*plain, "--append-eod", "--eod-token", "<pad>") == [[*ids, 0]]
    assert "this tokenizer has none" in refusal("a.jsonl", "--prepend-bos")

    Path("a.jsonl").write_text("[5, 6]\n[1, 5, 2]\n[]\n")
    assert preprocess(*with_bos) == [[5, 6], [1, 5, 2]]
    assert preprocess(*plain, "--prepend-bos", "--append-eod") == [[1, 5, 6, 2], [1, 5, 2]]


def test_progress_is_a_bar_on_a_terminal_and_lines_in_a_log(preprocess, write_jsonl, capsys, monkeypatch):
    write_jsonl("a.jsonl", ["one", "two"])
    monkeypatch.setattr(pipeline, "_SECONDS_BETWEEN_LINES", -1)
    preprocess("a.jsonl")
    assert capsys.readouterr().err == "2 documents, 6 tokens so far\n"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    preprocess("a.jsonl", "--num-docs", "4")
    assert " 2/4 " in capsys.readouterr().err


def test_ftfy(preprocess, write_jsonl):
    write_jsonl("a.jsonl", ["schÃ¶n"])
    assert preprocess("a.jsonl", "--ftfy") == [list("schön".encode())]


@pytest.mark.parametrize("marks_the_start", [False, True])
def test_a_huge_document_gives_the_tokens_of_the_whole(preprocess, bpe_folder, prose, monkeypatch, marks_the_start):
    reference = tokenizers.Tokenizer.from_file(str(bpe_folder / "tokenizer.json"))
    if marks_the_start:  # as Llama 2 does; such a text has no safe cut
        reference.normalizer = tokenizers.normalizers.Prepend("_")
    reference.save("tokenizer.json")
    Path("a.txt").write_text(text := "\n".join(prose))
    monkeypatch.setattr(encoding, "_PIECE", 200)
    assert preprocess("a.txt", "--vocab-file", "tokenizer.json") == [reference.encode(text).ids]


@pytest.mark.parametrize("workers", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_workers_keep_the_order(preprocess, write_jsonl, bpe_folder, prose, monkeypatch, workers):
    monkeypatch.setattr(pipeline, "_BATCH_SIZE", 300)
    write_jsonl("a.jsonl", prose)
    reference = tokenizers.Tokenizer.from_file(str(bpe_folder / "tokenizer.json"))
    neox_flags = ["--workers", workers, "--dataset-impl", "mmap", "--num-docs", "5", "--log-interval", "1"]
    assert preprocess("a.jsonl", "--vocab-file", str(bpe_folder), *neox_flags) == [
        reference.encode(t).ids for t in prose
    ]


def test_a_failed_run_keeps_the_earlier_output(preprocess, read_pair, capsys):
    Path("a.jsonl").write_bytes(BYTES)
    preprocess("a.jsonl")
    Path("a.jsonl").write_bytes(b'{"text": "new"}\n{')
    start = ["preprocess", "--input", "a.jsonl", "--tokenizer-type", "charleveltokenizer", "--output-prefix"]
    assert main([*start, "out/x"]) == 2
    assert read_pair("out/x_text_document") == EXPECTED
    assert main([*start, "a.jsonl/x"]) == 2
    assert "Choose another --output-prefix" in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_run_leaves_no_output_and_no_worker(preprocess, capsys):
    os.mkfifo("endless.jsonl")
    arguments = ["--input", "endless.jsonl", "--output-prefix", "out/x", "--tokenizer-type", "CharLevelTokenizer"]
    process = subprocess.Popen([sys.executable, FRONT, *arguments, "--workers", "2"], stderr=subprocess.DEVNULL)
    with open("endless.jsonl", "wb", buffering=0) as pipe:
        while not any(path.stat().st_size for path in Path("out").glob(".*.partial")):
            pipe.write(json.dumps({"text": "a" * 100_000}).encode() + b"\n")
        assert main(["preprocess", *arguments]) == 2
        assert "Another preprocess is writing" in capsys.readouterr().err
        workers = psutil.Process(process.pid).children()
        process.kill()
        process.wait()

    assert [path for path in Path("out").iterdir() if not path.name.startswith(".")] == []
    assert len(workers) >= 2
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    Path("a.jsonl").write_bytes(BYTES)
    assert preprocess("a.jsonl") == EXPECTED
    assert list(Path("out").glob("*.partial")) == []


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

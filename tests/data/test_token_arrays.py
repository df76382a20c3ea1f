"""The token files of other trainers, and datasets of many shards. Each is written here byte by byte."""

import gzip
import os
import struct
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import psutil
import pytest

from megatron_lite.data import cache, mapped
from megatron_lite.data.readers import arrays
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notices_so_far

DOCUMENTS = [[*range(300 + n, 300 + 2 * n + 30), 0] for n in range(4)]
IDS = list(chain(*DOCUMENTS))
ENDS = list(accumulate(map(len, DOCUMENTS)))
UNMARKED = [[id_ or 1 for id_ in document] for document in DOCUMENTS]  # only an index can tell these apart


def write(path, ids, kind="H", header=b""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(header + struct.pack(f"<{len(ids)}{kind}", *ids))
    return path


def llmc_header(magic, version, count):
    return struct.pack("<3i", magic, version, count).ljust(1024, b"\0")


def write_datatrove(path, kind="H", summary="gpt2|{width}\n{count}\n130 T"):
    write(path, list(chain(*UNMARKED)), kind)
    write(f"{path}.index", ENDS, "Q")
    if summary:
        Path(f"{path}.metadata").write_text(summary.format(width=struct.calcsize(kind), count=len(IDS)))
    return path


@pytest.mark.parametrize("name", ["train.bin", "part-00-00000.npy"])
@pytest.mark.parametrize(("kind", "dtype"), [("H", "uint16"), ("I", "uint32"), ("q", "int64")])
def test_the_width_of_a_headerless_file_is_found_and_said(documents, preprocess, name, kind, dtype):
    assert documents(write(name, IDS, kind)) == preprocess(name) == DOCUMENTS
    assert f"it is read as {dtype}, since" in notices_so_far()[0]
    assert not Path(".megatron-lite").exists()  # nothing was copied


def test_widths_that_the_ids_do_not_show(documents, monkeypatch):
    with pytest.raises(DataError, match="too few tokens to tell how wide they are: set token_dtype"):
        documents(write("a.bin", [7, 0, 8, 0]))
    assert documents("a.bin", token_dtype="uint16") == [[7, 0], [8, 0]]
    assert documents("a.bin", token_dtype="uint32") == [[7, 8]]
    assert documents(write("dna.bin", [1, 2, 3, 4] * 20 + [0])) == [[1, 2, 3, 4] * 20 + [0]]
    with pytest.raises(DataError, match="as a loss mask does"):
        documents(write("mask.npy", [0, 1, 1] * 100, "?"))

    with pytest.raises(DataError, match="holds the token id 100000"):  # not twice as many small ids
        documents(write("a.bin", [100_000, *IDS], "I"))
    monkeypatch.setattr("megatron_lite.data.tokenizers.byte_level.ByteTokenizer.vocab_size", 128_256)
    assert documents("a.bin", vocab_size=128_256)[0][0] == 100_000
    with pytest.raises(DataError, match="16-bit ids, too narrow for the 128,256 of this tokenizer"):
        documents(write("a.bin", IDS), vocab_size=128_256)


def test_a_file_without_document_ends_is_split_by_tokens(corpus, documents, monkeypatch):
    opened = corpus(data_path=write("a.bin", range(300, 400)), split="8,2")
    assert [opened.describe()[split][0]["tokens"] for split in ("train", "valid")] == [80, 20]
    assert opened.stream("valid", 1).rows(0, 1).tokens.min() >= 380
    assert "a.bin has no end-of-document token (0)" in notices_so_far()[-1]
    monkeypatch.setattr(arrays, "_LONGEST_DOCUMENT", 60)
    assert documents("a.bin") == [list(range(300, 360)), list(range(360, 400))]


def test_llmc(documents):
    write("a.bin", [0, 5, 6, 0, 7], "H", llmc_header(20240520, 1, 5))
    assert documents("a.bin") == [[0, 5, 6], [0, 7]]
    write("b.bin", [4, 94, 70_000, 94, 7], "I", llmc_header(20240801, 7, 5))  # Llama 3's documents begin with BOS
    assert documents("b.bin", vocab_size=128_256, tokenizer={"bos_token": "^"}) == [[4], [94, 70_000], [94, 7]]
    os.truncate("a.bin", 1030)
    with pytest.raises(DataError, match=r"a\.bin has 1,030 bytes, but its llm\.c header stands for 1,034"):
        documents("a.bin")
    with pytest.raises(DataError, match="magic 20240522 and version 1, which is not that of its token files"):
        documents(write("hellaswag.bin", IDS, "H", llmc_header(20240522, 1, 5)))


def test_numpy_files_with_a_header(documents):
    np.save("a.npy", np.array(IDS, ">i4"))
    np.save("rows.npy", np.array([[1, 0, 2], [3, 4, 5]], "u2"))
    np.save("floats.npy", np.ones(4))
    assert (documents("a.npy"), documents("rows.npy")) == (DOCUMENTS, [[1, 0, 2], [3, 4, 5]])
    with pytest.raises(DataError, match="holds an array of float64"):
        documents("floats.npy")
    for size, message in ((200, "but its header stands for"), (40, "damaged NumPy header")):
        os.truncate("a.npy", size)
        with pytest.raises(DataError, match=message):
            documents("a.npy")


def test_olmo_with_its_table_of_documents_and_its_label_mask(documents):
    write("sft/token_ids_part_0000.npy", list(chain(*UNMARKED)), "I")
    table = "".join(f"{start},{end},id,s3://x,1\r\n" for start, end in zip([0, *ENDS], ENDS, strict=False))
    Path("sft/token_ids_part_0000.csv.gz").write_bytes(gzip.compress(table.encode()))
    Path("sft/dataset_statistics.txt").write_text("4 documents")
    assert documents("sft") == UNMARKED
    write("sft/labels_mask_part_0000.npy", [id_ > 330 for id_ in chain(*UNMARKED)], "?")
    expected = [(row, [id_ if id_ > 330 else -100 for id_ in row]) for row in UNMARKED]
    assert documents("sft") == documents("sft/*.npy") == expected
    Path("sft/token_ids_part_0000.csv.gz").write_bytes(gzip.compress(table.partition("\n")[2].encode()))
    with pytest.raises(DataError, match=r"csv\.gz, line 1: this is not `start,end`"):
        documents("sft")


@pytest.mark.parametrize("kind", "HI")
@pytest.mark.parametrize("summary", ["gpt2|{width}\n{count}\n130 T", "gpt2\n{count}\n130 T", None])
def test_datatrove(documents, kind, summary):
    write_datatrove("set/00000_shuffled.ds", kind, summary)
    assert documents("set") == documents("set/*") == UNMARKED
    assert notices_so_far() == []
    os.truncate("set/00000_shuffled.ds", 200)
    with pytest.raises(DataError, match=r"00000_shuffled\.ds"):
        documents("set")


def test_datatroves_loss_mask(corpus, documents, preprocess, read_pair):
    write_datatrove("a.ds")
    write("a.ds.loss", [id_ % 2 for id_ in chain(*UNMARKED)], "?")
    labels = [[id_ if id_ % 2 else -100 for id_ in row] for row in UNMARKED]
    assert (preprocess("a.ds"), read_pair("out/x_labels_document")) == (UNMARKED, labels)
    rows = corpus(data_path="a.ds", split="3,1", pack_impl="unpacked").stream("valid", 1).rows(0, 1)
    assert rows.targets.tolist() == [labels[3][1:9]]
    assert documents("a.ds", use_labels=False) == UNMARKED
    os.truncate("a.ds.loss", 5)
    with pytest.raises(DataError, match=r"a\.ds\.loss has 5 bytes"):
        documents("a.ds")


def test_nanogpt_with_a_declared_type_is_raw_data(documents):
    write("nano/train.bin", [1, 2, 0, 3])
    Path("nano/metadata.json").write_text('{"data_dtype": "uint16"}')
    assert documents("nano/train.bin") == [[1, 2, 0], [3, 0]]


@pytest.fixture
def shards(write_pair, numbered):
    """Three shards, of which one is empty, and the same documents as one pair."""
    everything = write_pair("whole", numbered(30))
    for n, part in enumerate((everything[:12], [], everything[12:])):
        write_pair(f"set/part{n}_text_document", part)
    np.save("set/part0_text_document_train_indexmap_8ns_8sl_1234s_doc_idx.npy", np.arange(9))
    Path("set/README.md").write_text("The card.")
    return everything


@pytest.mark.parametrize("name", ["set", "set/*.bin", "set/*.idx", "set/part*", "set/part?_text_document"])
@pytest.mark.parametrize("where", ["disk", "http", "file"])
def test_shards_give_the_samples_of_their_concatenation(corpus, shards, request, name, where):
    if where != "disk":
        start = request.getfixturevalue("server").url if where == "http" else Path.cwd().as_uri()
        name = f"{start}/{name.replace('?', '[0-9]')}"
    ours, whole = (corpus(data_path=path, split="2,1") for path in (name, "whole"))
    for split in ("train", "valid"):
        assert np.array_equal(*(each.stream(split, 40).rows(0, 40).tokens for each in (ours, whole)))


def test_a_shard_that_has_lost_a_half_is_refused(documents, shards):
    Path("set/part2_text_document.idx").rename("kept.idx")
    with pytest.raises(DataError, match=r"part2_text_document\.bin has no \.idx, unlike the shards beside it"):
        documents("set")
    Path("kept.idx").rename("set/part2_text_document.idx")
    Path("set/part0_text_document.bin").unlink()
    with pytest.raises(DataError, match=r"Cannot read set/part0_text_document\.bin"):
        documents("set")


def test_a_download_is_kept_until_the_file_changes(documents, preprocess, shards, server, write_pair):
    server.failing.append("/whole.bin?token=hush")
    assert documents(f"{server.url}/whole?token=hush") == shards
    assert not any("hush" in str(path) for path in Path().rglob("*"))
    server.fetched.clear()
    assert documents(f"{server.url}/whole.bin?token=new") == preprocess(f"{server.url}/whole.idx") == shards
    assert not [path for path in server.fetched if path.startswith(("/whole.bin?", "/whole.idx"))]
    write_pair("whole", [[1, 2]])
    assert documents(f"{server.url}/whole") == [[1, 2]]
    with pytest.raises(DataError, match="nothing does not exist"):
        documents(f"{server.url}/nothing")


def test_more_shards_than_open_files(documents, monkeypatch):
    monkeypatch.setattr(mapped, "_MOST_OPEN", 4)
    monkeypatch.setattr(mapped, "_open_files", type(mapped._open_files)())
    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)
    for n in range(30):
        write(f"set/train_{n:02}.bin", IDS)
    write("set/val.bin", [9, 0])
    most, process, read = [], psutil.Process(), mapped.MappedFile.array
    before = process.num_fds()
    monkeypatch.setattr(mapped.MappedFile, "array", lambda *given: most.append(process.num_fds()) or read(*given))
    assert documents("set") == documents("set") == [*DOCUMENTS * 30, [9, 0]]
    assert max(most) - before < 20
    assert "set/val.bin is read with the other shards" in notices_so_far()[0]
    assert documents("set", tokenizer={"eod_token": "\t"})[-2:] == [[9], [0]]  # the cached index is not reused


def test_inert_keys(corpus, write_pair, write_jsonl):
    def inert(*paths, **keys):
        found = corpus(train_data_paths=paths, **keys).inert_keys()
        assert found.pop("chat_loss") and bool(found.pop("allow_chopped", None)) == ("pack_impl" not in keys)
        return found

    write_pair("pair", [[1]])
    write_jsonl("text.jsonl", ["a"])
    Path("ids.jsonl").write_text('{"input_ids": [1], "labels": [1]}')
    assert inert("pair").keys() == {"prepend_bos", "append_eod", "jsonl_key", "use_labels", "token_dtype"}
    assert inert("pair")["append_eod"] == "token files are read as they are"
    assert inert(write("a.bin", IDS)).keys() == {"prepend_bos", "append_eod", "jsonl_key", "use_labels"}
    assert inert("text.jsonl").keys() == inert("pair", "text.jsonl").keys() == {"use_labels", "token_dtype"}
    assert inert("ids.jsonl").keys() == {"token_dtype"}
    assert inert("ids.jsonl", pack_impl="prepacked").keys() == {"prepend_bos", "append_eod", "token_dtype"}

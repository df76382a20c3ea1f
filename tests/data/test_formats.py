"""Corpora in the formats of other trainers."""

import gzip
import io
import json
import lzma
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import forget_notices, notices_so_far

ROWS = [[n, 0, n + 1, n + 2, 0] for n in range(1, 13)]


def write_parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=5)


@pytest.fixture
def shards():
    Path("shards").mkdir()
    for shard in range(4):
        with tarfile.open(f"shards/{shard:08}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for n, row in enumerate(ROWS[3 * shard : 3 * shard + 3]):
                content, member = gzip.compress(json.dumps(row).encode()), tarfile.TarInfo(f"{n}.json.gz")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    entries = [{"shard": f"{n:08}", "num_chunks" if n else "num_sequences": 3} for n in range(4)]
    Path("shards/manifest.jsonl").write_text("\n".join(map(json.dumps, entries)))


@pytest.mark.parametrize(
    "kind", [pyarrow.list_(pyarrow.int64()), pyarrow.large_list(pyarrow.uint16()), pyarrow.list_(pyarrow.int32(), 5)]
)
def test_parquet_rows_of_ids(preprocess, kind):
    write_parquet("a.parquet", other=range(12), input_ids=pyarrow.array(ROWS, kind))
    assert preprocess("a.parquet") == ROWS


def test_parquet_text_and_faults(preprocess, refusal):
    write_parquet("a.parquet", text=["a", None, "é"], input_ids=[[1], [2], [3, None]])
    assert "a.parquet, row 2: 'text' is null" in refusal("a.parquet")
    assert preprocess("a.parquet", "--skip-bad-records") == [[97], [195, 169]]
    assert "a.parquet, row 3" in refusal("a.parquet", "--jsonl-keys", "input_ids")
    assert "no key 'body' (it has 'text', 'input_ids'" in refusal("a.parquet", "--jsonl-keys", "body")
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes()[:-9])
    assert "a.parquet cannot be read as Parquet" in refusal("a.parquet")


def test_parquet_that_gives_fewer_rows_than_it_lists(refusal):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"] * 37}), "a.parquet")
    count, more = b"\x16\x4a\x19", b"\x16\x4c\x19"  # the footer's row count in Thrift: 37, and 38
    Path("a.parquet").write_bytes(Path("a.parquet").read_bytes().replace(count, more, 1))
    assert "gave 37 of its 38 rows" in refusal("a.parquet")


def test_shards(preprocess, corpus, shards):
    assert preprocess("shards/manifest.jsonl") == preprocess("shards") == preprocess("shards/*.tar") == ROWS
    keys = {"train_data_paths": "shards/manifest.jsonl", "pack_impl": "prepacked", "seq_length": 4}
    assert sorted(corpus(**keys).stream("train", 12).rows(0, 12).tokens.tolist()) == ROWS
    Path("shards/00000001.tar").write_bytes(Path("shards/00000000.tar").read_bytes())
    assert sorted(corpus(**keys).stream("train", 12).rows(0, 12).tokens.tolist()) == sorted(ROWS[:3] * 2 + ROWS[6:])
    Path("shards/00000001.tar").unlink()
    with pytest.raises(DataError, match=r"00000001\.tar"):
        corpus(**keys)


def tar_of(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if content is None:
                member.type, member.linkname = tarfile.SYMTYPE, "elsewhere"
            member.size = len(content or b"")
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def lines_of(texts):
    return "".join(json.dumps({"text": text, "meta": {}}) + "\n" for text in texts).encode()


def test_every_member_of_a_tar_is_read_or_named(preprocess, refusal, documents):
    write_parquet("h.parquet", text=["h"])
    members = {
        "a.txt": b"a",
        "._a.txt": b"\0\5\x16\7",
        "part0.jsonl": lines_of("bc"),
        "2005-06.jsonl.zst": zstandard.compress(lines_of("de")),  # as in OpenWebText2
        "c4.json.gz": gzip.compress(lines_of("fg")),
        "h.parquet": Path("h.parquet").read_bytes(),
        "subset_data.xz": lzma.compress(tar_of({"i.txt": b"i", "i.png": b"?"})),  # as in OpenWebText
        "j.json": b'{"text":\n "j"}',
        "k.json": b'"k"',
        "README.md": b"The card.",
        "link.txt": None,
    }
    Path("a.tgz").write_bytes(gzip.compress(tar_of(members)))
    assert preprocess("a.tgz") == [[byte] for byte in b"abcdefghijk"]
    skipped = (
        "skipped 3 tar members that are not text, JSON, Parquet or tar, first:\n"
        "  a.tgz, member subset_data.xz, member i.png\n  a.tgz, member README.md\n  a.tgz, member link.txt"
    )
    for _ in ("tokenised", "found in the cache"):
        forget_notices()
        assert len(documents("a.tgz")) == 11
        assert notices_so_far() == [skipped]

    Path("b.tar").write_bytes(tar_of({"x.jsonl": lines_of("a") + b"{"}))
    assert "b.tar, member x.jsonl, line 2: this is not one line of JSON" in refusal("b.tar")
    Path("b.tar").write_bytes(tar_of({"x.jsonl.zst": zstandard.compress(lines_of("ab"))[:-1]}))
    assert "b.tar: member x.jsonl.zst: Compressed file ended" in refusal("b.tar")


def test_data_that_the_first_release_read_rightly_keeps_its_fingerprint(corpus):
    """The values are those of release b3719cf, whose checkpoints hold them."""
    Path("a.tar").write_bytes(tar_of({"a.txt": b"a\r\nb", "a.jpg": b"?", "README.md": b"?", "b.json": b"[1,\n2]"}))
    Path("a.jsonl").write_text('{"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 1]}')
    Path("masked.jsonl").write_text('{"input_ids": [1, 2], "labels": [-100, 2]}')
    Path("class.jsonl").write_text('{"input_ids": [1, 2], "labels": 1}')
    np.array([1, 2, 0, 4, 5], "uint16").tofile("train.bin")
    Path("metadata.json").write_text('{"data_dtype": "uint16"}')

    def fingerprint(path, **keys):
        return corpus(train_data_paths=path, **keys).describe()["train"][0]["fingerprint"]

    assert fingerprint("a.tar") == "3d97c86aaca67d82eaceb0e5cd8d7ebb"
    assert fingerprint("*.bin") == "d373174121258e3716f8d46e2d2daad4"
    assert fingerprint("a.jsonl") == fingerprint("class.jsonl") == "21057a1922a7ea85e609425bcdfa6c37"
    assert fingerprint("masked.jsonl", use_labels=False) == fingerprint("a.jsonl") != fingerprint("masked.jsonl")


def test_a_folder_that_hugging_face_datasets_saved(preprocess):
    Path("set").mkdir()
    table = pyarrow.table({"input_ids": ROWS})
    for name in ("data-00000-of-00001", "cache-5f2a"):
        with pyarrow.ipc.new_stream(f"set/{name}.arrow", table.schema) as stream:
            stream.write_table(table, max_chunksize=5)
    Path("set/state.json").write_text("{}")
    with pyarrow.ipc.new_file("a.arrow", table.schema) as file:
        file.write_table(table)
    assert preprocess("set") == preprocess("a.arrow") == ROWS


SHARD_DAMAGE = {
    "empty": lambda data: b"",
    "cut between members": lambda data: data[:2048],
    "cut within a member": lambda data: data[:2570],
    "damaged header": lambda data: data[:1030] + b"!" + data[1031:],
    "damaged member": lambda data: data[:1548] + b"!" + data[1549:],
}


@pytest.mark.parametrize("damage", SHARD_DAMAGE)
def test_a_bad_shard_is_left_out_whole_within_the_tolerance(preprocess, refusal, shards, damage):
    shard = Path("shards/00000001.tar")
    shard.write_bytes(SHARD_DAMAGE[damage](shard.read_bytes()))
    assert "00000001.tar" in refusal(str(shard))
    assert "00000001.tar is bad" in refusal("shards")
    assert preprocess("shards", "--bad-shard-tolerance", "0.25") == ROWS[:3] + ROWS[6:]
    Path("shards/00000003.tar").unlink()
    assert "2 of the 4 shards" in refusal("shards", "--bad-shard-tolerance", "0.25")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"shard": "00000000", "num_sequences": 4}, "holds 3 rows, and the manifest says 4"),
        ({"shard": "../00000000", "num_sequences": 3}, "line 1: the shard '../00000000' is not within"),
        ({"text": "a"}, "line 1: a manifest has lines such as"),
    ],
)
def test_a_wrong_manifest(refusal, shards, entry, message):
    Path("shards/manifest.jsonl").write_text(json.dumps(entry))
    assert message in refusal("shards")


def test_urls(preprocess, refusal, documents, shards, server):
    server.failing.append("/shards/00000002.tar")
    assert preprocess(f"{server.url}/shards/manifest.jsonl") == ROWS
    assert server.failing == []
    assert documents(f"{server.url}/shards/") == preprocess(f"{server.url}/shards/*.tar") == ROWS
    write_parquet("a.parquet", input_ids=ROWS)
    assert preprocess(f"{server.url}/a.parquet") == ROWS

    Path("shards/00000002.tar").unlink()
    message = refusal(f"{server.url}/shards/manifest.jsonl?token=hush")
    assert "00000002.tar is bad: HTTP 404" in message
    assert "hush" not in message
    assert documents(f"{server.url}/a.parquet") == ROWS


@pytest.mark.parametrize("dtype", ["uint16", "uint32"])
def test_headerless_tokens_with_starts(preprocess, refusal, corpus, dtype):
    np.array([1, 2, 0, 4, 5, 300], dtype).tofile("train.bin")
    np.array([0, 2, 5], "uint64").tofile("train.bin.idx")
    assert "--token-dtype" in refusal("train.bin")
    assert preprocess("train.bin", "--token-dtype", dtype) == [[1, 2], [0, 4, 5], [300]]

    Path("metadata.json").write_text(json.dumps({"data_dtype": dtype, "doc_offset_dtype": "uint64"}))
    assert preprocess("train.bin") == [[1, 2], [0, 4, 5], [300]]
    assert corpus(train_data_paths="train.bin", append_eod=False).describe()["train"][0]["tokens"] == 6
    assert f"metadata.json says {dtype}" in refusal("train.bin", "--token-dtype", "int64")
    np.array([0, 2, 7], "uint64").tofile("train.bin.idx")
    assert "does not list the starts" in refusal("train.bin")
    Path("train.bin").write_bytes(Path("train.bin").read_bytes()[:-1])
    assert "Is it truncated?" in refusal("train.bin")


def test_headerless_tokens_without_starts_end_at_each_eod(preprocess, refusal, write_pair):
    np.array([1, 2, 0, 4, 0, 6], "uint16").tofile("train.bin")
    assert preprocess("train.bin", "--token-dtype", "uint16") == [[1, 2, 0], [4, 0], [6]]
    assert "token id 131073" in refusal("train.bin", "--token-dtype", "uint32")
    np.arange(500, dtype="uint32").tofile("train.bin")
    assert "seems to hold 32-bit ids" in refusal("train.bin", "--token-dtype", "uint16")
    write_pair("ready", [[1]])
    assert preprocess("ready.bin") == [[1]]

import struct
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_lite.data import token_file
from megatron_lite.data.token_file import TokenFile, dtype_for, write_token_file
from megatron_lite.utils.errors import DataError

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
DOCUMENTS = st.lists(st.lists(st.integers(0, 255), max_size=6), max_size=8)


def read_checked(prefix):
    file = TokenFile.open(Path(prefix))
    file.summarize()
    return [file[n].tolist() for n in range(len(file))]


def test_the_stored_format():
    with write_token_file(Path("a"), dtype_for(65499)) as writer:
        writer.add(np.array([1, 2, 258]), np.array([2, 1]))
    assert Path("a.bin").read_bytes().hex() == "010002000201"
    assert Path("a.idx").read_bytes() == b"MMIDIDX\0\0" + bytes.fromhex(
        "0100000000000000 08 0200000000000000 0300000000000000 02000000 01000000"
        "0000000000000000 0400000000000000 0000000000000000 0100000000000000 0200000000000000"
    )
    assert dtype_for(65500) == np.int32


@settings(seeded, max_examples=30)
@given(documents=DOCUMENTS, kind=st.sampled_from("BhHiq"))
def test_reading_and_writing_agree_with_the_layout(write_pair, monkeypatch, documents, kind):
    monkeypatch.setattr(token_file, "_BLOCK", 4)
    write_pair("theirs", documents, kind)
    assert read_checked("theirs") == documents
    with write_token_file(Path("ours"), np.dtype(kind)) as writer:
        for document in documents:
            writer.add(np.array(document), np.array([len(document)]))
    for suffix in ("bin", "idx"):
        assert Path(f"ours.{suffix}").read_bytes() == Path(f"theirs.{suffix}").read_bytes()


@settings(seeded, max_examples=400)
@given(documents=DOCUMENTS, kind=st.sampled_from("Hi"), data=st.data())
def test_a_damaged_index_is_refused_or_still_gives_the_same_documents(write_pair, documents, kind, data):
    write_pair("a", documents, kind)
    index = bytearray(Path("a.idx").read_bytes())
    start = data.draw(st.integers(0, len(index)))
    patch = data.draw(st.binary(max_size=9))
    removed = data.draw(st.sampled_from([len(patch), 0, 1, 4, 8, len(index)]))
    index[start : start + removed] = patch
    Path("a.idx").write_bytes(index)
    try:
        assert read_checked("a") == documents
    except DataError as error:
        assert "a.idx" in str(error)


def test_every_flipped_bit_of_the_header_lengths_and_offsets_is_found(write_pair):
    write_pair("a", [[1, 2, 3], [4], [5, 6]])
    index = Path("a.idx").read_bytes()
    for bit in range(8 * (34 + 3 * 12)):
        Path("a.idx").write_bytes((int.from_bytes(index, "little") ^ 1 << bit).to_bytes(len(index), "little"))
        with pytest.raises(DataError):
            read_checked("a")


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("bin", lambda data: data[:-2], "a.bin has 10 bytes, but a.idx describes 12. The .bin is truncated"),
        ("bin", lambda data: data * 2, "The .idx belongs to another .bin"),
        ("idx", lambda data: data[:50], "a.idx is truncated"),
        ("idx", lambda data: b"TNTIDX\0\0" + data[8:], "old 'lazy' or 'cached' format"),
        ("idx", lambda data: data[:17] + b"\x06" + data[18:], "type code 6"),
        ("idx", None, "Cannot read a.idx"),
        ("bin", None, "Cannot read a.bin"),
    ],
)
def test_messages(corpus, write_pair, suffix, damage, message):
    write_pair("a", [[1, 2, 3], [4], [5, 6]])
    path = Path(f"a.{suffix}")
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(DataError, match=message):
        corpus(data_path="a")


def test_indexes_of_other_writers(write_pair):
    documents = write_pair("a", [[1, 2, 3], [4], [5, 6]])
    index = Path("a.idx").read_bytes()
    Path("a.idx").write_bytes(index + b"\0\0\0")  # megatron-core's modes
    assert read_checked("a") == documents
    Path("a.idx").write_bytes(index[:26] + struct.pack("<Q", 1) + index[34:-24])  # NeoX's merge keeps a short table
    assert read_checked("a") == documents


@pytest.mark.parametrize("name", ["set.v1", "set.v1.bin", "set.v1.idx", "~/set.v1"])
def test_ways_to_name_a_pair(corpus, write_pair, monkeypatch, tmp_path, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_pair("set.v1", [[7] * 9])
    assert corpus(train_data_paths=name).stream("train", 1).rows(0, 1).tokens.tolist() == [[7] * 9]


def test_a_missing_dataset(corpus, write_pair):
    write_pair("pile_text_document", [[1]])
    with pytest.raises(DataError, match=r"Did you mean pile_text_document\?"):
        corpus(data_path="pile")
    for name in ("nothing", "**/nothing*", "n" * 300):
        with pytest.raises(DataError, match="does not exist"):
            corpus(data_path=name)


@pytest.mark.parametrize("token", [100, -1])
def test_an_id_outside_the_vocabulary_is_found_before_training(corpus, write_pair, token):
    write_pair("a", [[1, 99], [token]], "i")
    with pytest.raises(DataError, match=f"a holds the token id {token}, .* 0 to 99"):
        corpus(data_path="a", vocab_size=100)


def test_an_id_that_the_summary_of_a_large_file_misses_is_found_when_read(corpus, write_pair, monkeypatch):
    monkeypatch.setattr(token_file, "_SAMPLED_BLOCKS", 2)
    monkeypatch.setattr(token_file, "_SAMPLED_BLOCK_BYTES", 4)
    write_pair("a", [[1, 1, 1, 1, 100, 1, 1, 1, 1]])
    stream = corpus(train_data_paths="a", vocab_size=100).stream("train", 1)
    with pytest.raises(DataError, match="a holds the token id 100"):
        stream.rows(0, 1)


def test_the_end_of_a_sparse_file_of_more_than_2_to_the_32_tokens(corpus):
    lengths = [2**31 - 1, 2**31 - 1, 1000, 9]
    offsets = [2 * sum(lengths[:n]) for n in range(4)]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 4, 5)
    Path("a.idx").write_bytes(header + struct.pack("<4i4q5q", *lengths, *offsets, *range(5)))
    with open("a.bin", "wb") as file:
        file.seek(offsets[2])
        file.write(np.arange(1, 1010, dtype="<u2").tobytes())

    last = corpus(data_path="a", split="3,1").stream("valid", 1).rows(0, 1)
    assert last.tokens.tolist() == [list(range(1001, 1010))]

    # With this seed the shuffle leaves the documents in file order, so that the stream too passes 2^32 before its end.
    seed = next(seed for seed in range(999) if np.random.RandomState(seed).permutation(4).tolist() == [0, 1, 2, 3])
    samples = (sum(lengths) - 1) // 1001
    random = np.random.RandomState(seed)
    random.permutation(4)
    position = int(random.permutation(samples).argmax())
    row = corpus(data_path="a", split="1", seq_length=1001, seed=seed).stream("train", samples).rows(position, 1)
    first = (samples - 1) * 1001 - offsets[2] // 2
    assert row.tokens[0].tolist() == [max(0, first + n + 1) for n in range(1002)]
    assert row.tokens[0, -1] > 2


@pytest.mark.skipif(not psutil.LINUX, reason="counts bytes read through /proc")
def test_mmap_warmup_reads_the_file_once_more(corpus, write_pair):
    write_pair("a", [[1] * 200_000])

    def bytes_read(**keys):
        before = psutil.Process().io_counters().read_chars
        corpus(data_path="a", **keys)
        return psutil.Process().io_counters().read_chars - before

    assert bytes_read(mmap_warmup=True) - bytes_read() >= 399_000

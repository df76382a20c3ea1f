"""Token files that change while a run reads them."""

import os
from pathlib import Path

import pytest

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notices_so_far

ROW = [[7] * 9]


@pytest.fixture
def opened(corpus, write_pair):
    write_pair("a", [[7] * 9] * 2000)  # both files have several pages, so a truncation leaves some unbacked
    write_pair("labels", [[7] * 9] * 2000, "i")
    for path in Path().glob("*.*"):
        os.utime(path, (1, 1))
    opened = corpus(train_data_paths="a", train_label_data_paths="labels", pack_impl="prepacked")
    return opened, opened.stream("train", 10)


@pytest.mark.parametrize("name", ["a.bin", "a.idx", "labels.bin", "labels.idx"])
def test_a_truncated_file_is_named_at_the_next_read(opened, name):
    corpus, stream = opened
    os.truncate(name, 0)
    for use in (lambda: stream.rows(0, 10), corpus.check_files):
        with pytest.raises(DataError, match=f"{name} changed while it was in use: it had .* bytes and has 0"):
            use()


def test_an_overwritten_file_is_not_trained_on(opened):
    corpus, stream = opened
    with open("a.bin", "r+b") as file:
        file.seek(20_000)
        file.write(b"\x08")
    for use in (corpus.check_files, lambda: stream.rows(0, 1)):
        with pytest.raises(DataError, match=r"a\.bin changed while it was in use: it was overwritten"):
            use()


def test_a_touched_file_stays_usable(opened):
    corpus, stream = opened
    corpus.check_files()
    assert notices_so_far() == []
    os.utime("a.bin")
    assert stream.rows(0, 1).tokens.tolist() == ROW
    assert "a.bin has a new modification time but the same fingerprint" in notices_so_far()[0]


def test_a_run_keeps_the_file_that_another_has_replaced(opened, write_pair):
    corpus, stream = opened
    write_pair("new", [[8] * 9])
    os.replace("new.bin", "a.bin")
    os.unlink("a.idx")
    corpus.check_files()
    assert stream.rows(0, 1).tokens.tolist() == ROW
    assert [text.split(".")[1] for text in notices_so_far()] == [f"{s} was replaced or removed" for s in ("bin", "idx")]

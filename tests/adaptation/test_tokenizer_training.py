import json

import pytest
import sentencepiece
import tokenizers

from megatron_lite.data.tokenizer_training import PASSAGE_CHARACTERS, read_passages

UNSEEN = "Der  Fuchs 狐\n\tsprang 2024 ﬁ"


def test_both_kinds_cover_any_text_and_report_tokens_per_word(corpus, trained_tokenizers, run, tmp_path, capsys):
    byte_level = tokenizers.Tokenizer.from_file(str(trained_tokenizers["byte-level"] / "tokenizer.json"))
    assert byte_level.get_vocab_size() == 320
    assert byte_level.decode(byte_level.encode(UNSEEN).ids) == UNSEEN

    flags = ("--type", "sentencepiece", "--vocab-size", 330, "--compare", trained_tokenizers["byte-level"])
    run("train-tokenizer", tmp_path, "--input", corpus, *flags)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert pieces.decode(pieces.encode(UNSEEN)) == UNSEEN
    assert (pieces.unk_id(), pieces.bos_id(), pieces.eos_id(), pieces.pad_id(), len(pieces)) == (0, 1, 2, 3, 330)

    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    words = len(" ".join(texts).split())
    counts = sum(len(byte_level.encode(text)) for text in texts), sum(map(len, pieces.encode(texts)))
    for line, count in zip(capsys.readouterr().out.splitlines(), counts, strict=True):
        assert line.endswith(f" {count / words:.3f} tokens per word")


def test_a_long_document_is_cut_and_nothing_is_lost(tmp_path):
    text = "ein Wort\n" * 1000 + "x" * 9000 + " noch eins" * 1000
    (tmp_path / "long.txt").write_text(text)
    passages = list(read_passages([str(tmp_path / "long.txt")]))
    assert "".join(passages) == text
    assert max(map(len, passages)) == PASSAGE_CHARACTERS


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
@pytest.mark.parametrize(
    ("lines", "size", "message"),
    [
        ('{"text": " "}\n', 300, "holds no text"),
        ("[1, 2]\n", 300, "token ids"),
        ('{"text": "abc"}\n', 200, "must be above"),
        ('{"text": "%s"}\n{"text"\n' % ("ab " * 400_000), 300, "line 2"),  # past the sample: met within the library
    ],
    ids=["blank", "ids", "small", "broken"],
)
def test_bad_input_leaves_nothing(run, tmp_path, capsys, kind, lines, size, message):
    (corpus := tmp_path / "text.jsonl").write_text(lines)
    run("train-tokenizer", tmp_path / "out", "--input", corpus, "--type", kind, "--vocab-size", size, expect=2)
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [corpus]

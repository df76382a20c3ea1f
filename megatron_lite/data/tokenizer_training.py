"""Learn a tokenizer from a corpus, and measure how finely a tokenizer cuts text."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import tokenizers

from megatron_lite.data.readers import Reading, find_inputs, read_records
from megatron_lite.data.tokenizers.base import END_OF_TEXT, Tokenizer
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra

PASSAGE_CHARACTERS = 4096
SENTENCEPIECE_LINES = 10_000_000  # it holds its text in memory, so it samples a larger corpus


def read_passages(names: Sequence[str], key: str | None = None) -> Iterator[str]:
    """The documents of a raw corpus, long ones in pieces. A corpus without text is refused at once."""
    inputs = [path for name in names for path in find_inputs(name)]

    def passages() -> Iterator[str]:
        for (document,) in read_records(inputs, Reading([key], vocab_size=2**31, eod_id=0)):
            if not isinstance(document, str):
                raise DataError(f"{', '.join(names)} holds token ids. Give the text itself.")
            yield from filter(str.strip, _cut(document))

    if (first := next(rest := passages(), None)) is None:
        raise DataError(f"{', '.join(names)} holds no text.")
    return chain([first], rest)


def train_byte_level(passages: Iterable[str], vocab_size: int, folder: Path) -> None:
    """GPT-2's kind. Id 0 ends a document."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[END_OF_TEXT], initial_alphabet=byte_level.alphabet(), show_progress=False
    )
    backend.train_from_iterator(passages, trainer)
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")


def train_sentencepiece(passages: Iterable[str], vocab_size: int, folder: Path) -> None:
    """Llama 2's kind: digits stand alone, and rare characters fall back to bytes. Ids 0 to 3 are unknown, BOS, EOS
    and padding."""
    sentencepiece = import_extra("sentencepiece", extra="sentencepiece", needed_for="A SentencePiece tokenizer")
    model, failures = io.BytesIO(), []

    def lines() -> Iterator[str]:
        try:
            yield from (line for passage in passages for line in passage.splitlines())
        except BaseException as error:  # the library would turn it into an error of its own
            failures.append(error)
            raise

    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines(),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            max_sentence_length=4 * PASSAGE_CHARACTERS,
            input_sentence_size=SENTENCEPIECE_LINES,
            pad_id=3,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if not failures:
            reason = str(error).rpartition("] ")[2].partition(" Increase")[0].rstrip(". ")
            raise DataError(
                f"SentencePiece cannot learn {vocab_size:,} tokens: {reason}. Raise --vocab-size."
            ) from None
    if failures:
        raise failures[0]
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def tokens_per_word(tokenizer: Tokenizer, passages: Sequence[str]) -> float:
    """Words are what whitespace divides."""
    return sum(map(len, tokenizer.encode_batch(passages))) / sum(len(passage.split()) for passage in passages)


def _cut(text: str) -> Iterator[str]:
    start = 0
    while len(text) - start > PASSAGE_CHARACTERS:
        limit = start + PASSAGE_CHARACTERS
        end = next((at for gap in "\n " if (at := text.rfind(gap, start + 1, limit)) > 0), limit)
        yield text[start:end]
        start = end
    yield text[start:]

"""Auxiliary vectors: fastText trained on the new language, or read from a file."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from megatron_lite.data.readers.streams import READ_ERRORS, open_text
from megatron_lite.data.tokenizer_training import read_passages
from megatron_lite.interop.tokenizer_swap.options import SwapOptions
from megatron_lite.interop.tokenizer_swap.rows import TokenVectors
from megatron_lite.interop.tokenizer_swap.vocabulary import TokenKind, Vocabulary
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra
from megatron_lite.utils.notices import notice, say

_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")


@dataclass(frozen=True)
class WordVectors:
    known: dict[str, np.ndarray]
    from_ngrams: Callable[[str], np.ndarray] | None = None
    """A vector for any string, if the model has character n-grams."""


def by_spelling(vocabulary: Vocabulary, vectors: WordVectors) -> TokenVectors:
    """For vectors of this very tokenizer's tokens. One that was too rare to learn gets none."""
    return _usable({id_: vectors.known.get(token.spelling) for id_, token in vocabulary.tokens.items()})


def by_word(vocabulary: Vocabulary, vectors: WordVectors) -> TokenVectors:
    """For vectors of words: each token is looked up as the text that it stands for."""
    if vectors.from_ngrams is None:
        notice("vectors in a text file have no character n-grams, so only tokens that are whole words get one")
    look_up = vectors.from_ngrams or vectors.known.get
    words = {
        id_: (token.word or "").strip() for id_, token in vocabulary.tokens.items() if token.kind != TokenKind.SPECIAL
    }
    return _usable({id_: look_up(word) for id_, word in words.items() if word})


def train_vectors(vocabulary: Vocabulary, options: SwapOptions) -> WordVectors:
    """CBOW on the text as the tokenizer cuts it, with fastText's own defaults and 10 negatives."""
    model = _gensim().FastText(
        vector_size=options.dimensions,
        epochs=options.epochs,
        min_count=options.min_count,
        negative=10,
        alpha=0.05,
        sample=1e-4,
        bucket=min(2_000_000, 16 * len(vocabulary.tokens)),  # few tokens have few n-grams
        workers=options.workers,
        seed=options.seed,
    )
    passages = read_passages(options.text, options.jsonl_key)
    with tempfile.TemporaryFile("w+") as file:  # so that the text is tokenised once, and never held whole
        while batch := list(islice(passages, 256)):
            file.writelines(" ".join(map(str, ids)) + "\n" for ids in vocabulary.tokenizer.encode_batch(batch))
        sentences = _Sentences(file, {str(id_): token.spelling for id_, token in vocabulary.tokens.items()})
        model.build_vocab(sentences)
        if len(model.wv):
            say(f"Training fastText on {model.corpus_total_words:,} tokens")
            model.train(sentences, total_words=model.corpus_total_words, epochs=model.epochs)
    return WordVectors(dict(zip(model.wv.index_to_key, model.wv.vectors, strict=True)))


def load_vectors(path: Path) -> WordVectors:
    """A fastText `.bin` model, or text with a word and its numbers on each line."""
    try:
        with path.open("rb") as file:
            is_model = file.read(4) == _FASTTEXT_MAGIC
        vectors = _read_model(path) if is_model else WordVectors(_read_text(path))
    except READ_ERRORS as error:
        raise DataError(f"Cannot read {path}: {error}. Check that it is whole and that you may read it.") from None
    if not vectors.known:
        raise DataError(f"{path} holds no vectors.")
    return vectors


@dataclass(frozen=True)
class _Sentences:
    """Can be read again for each epoch."""

    file: IO[str]
    spellings: dict[str, str]

    def __iter__(self) -> Iterator[list[str]]:
        self.file.seek(0)
        return ([self.spellings[id_] for id_ in line.split()] for line in self.file)


def _gensim() -> Any:
    return import_extra("gensim.models.fasttext", extra="fasttext", needed_for="fastText")


def _read_model(path: Path) -> WordVectors:
    load = _gensim().load_facebook_vectors
    try:
        model = load(str(path.resolve()))
    except Exception as error:  # a damaged file fails wherever the damage is met
        raise DataError(f"{path} is not a whole, unsupervised fastText model ({error}). Fetch it again.") from None
    return WordVectors(
        dict(zip(model.index_to_key, model.vectors, strict=True)), model.get_vector if model.bucket else None
    )


def _read_text(path: Path) -> dict[str, np.ndarray]:
    vectors: dict[str, np.ndarray] = {}
    announced, width, count = None, None, 0
    with open_text(str(path)) as file:
        for number, line in enumerate(file, 1):
            # Only these two divide fields: other whitespace, such as a no-break space, occurs within words.
            if not (fields := [each for each in line.rstrip("\n").replace("\t", " ").split(" ") if each]):
                continue
            if width is None and len(fields) == 2 and all(map(str.isdecimal, fields)):
                announced, width = map(int, fields)
                continue
            width = width or len(fields) - 1
            try:
                values = np.array(fields[1:], dtype=np.float32)
                if not (0 < len(values) == width and np.isfinite(values).all() and fields[0].encode()):
                    raise ValueError
            except ValueError:
                raise DataError(
                    f"{path}, line {number}: this is not a word in UTF-8 and {width or 'its'} numbers, with spaces "
                    "between. Give a .vec file, or an uncompressed fastText .bin model."
                ) from None
            vectors.setdefault(fields[0], values)
            count += 1
    if announced not in (None, count):
        raise DataError(f"{path} announces {announced:,} vectors and holds {count:,}. Mend or remove its first line.")
    return vectors


def _usable(found: dict[int, np.ndarray | None]) -> TokenVectors:
    kept = {id_: vector for id_, vector in found.items() if vector is not None and vector.any()}
    values = torch.from_numpy(np.array(list(kept.values()), dtype=np.float32))
    if not values.isfinite().all():
        raise DataError("Some fastText vectors are not finite. Train or fetch them again.")
    return TokenVectors(list(kept), values)

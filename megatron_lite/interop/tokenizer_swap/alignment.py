"""Turn one language's word vectors into another's space, by a bilingual dictionary."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megatron_lite.data.readers.records import is_unicode
from megatron_lite.data.readers.streams import READ_ERRORS
from megatron_lite.data.readers.text import numbered_lines
from megatron_lite.interop.tokenizer_swap.vectors import WordVectors
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice, say


def read_dictionary(path: Path) -> list[tuple[str, str]]:
    """Each line has a word of the old language and its translation, with a tab or spaces between."""
    pairs = []
    try:
        for number, line in numbered_lines(str(path)):
            words = [word.strip() for word in line.split("\t" if "\t" in line else None) if word.strip()]
            if len(words) != 2 or not is_unicode(line):
                raise DataError(
                    f"{path}, line {number}: this is not a word and its translation in UTF-8, "
                    "with a tab or spaces between. Mend or remove it."
                )
            pairs.append((words[0], words[1]))
    except READ_ERRORS as error:
        raise DataError(f"Cannot read {path}: {error}. Check that it is whole and that you may read it.") from None
    return pairs


def rotation_between(source: WordVectors, target: WordVectors, pairs: list[tuple[str, str]]) -> Tensor:
    """Orthogonal Procrustes: the R [source dimensions, target dimensions] that brings source R nearest to target."""
    known = _known_pairs(source, target, pairs)
    if len(known) < len(_known_pairs(target, source, pairs)):
        raise DataError(
            "More of the dictionary's pairs have vectors when read from right to left. The old language comes "
            "first: exchange its columns, or exchange --source-vectors and --vectors."
        )
    if not known:
        raise DataError(f"None of the dictionary's {len(pairs):,} pairs has a vector for both words.")
    say(f"Aligning the word vectors on {len(known):,} of the dictionary's {len(pairs):,} pairs")
    left, right = (torch.from_numpy(np.array(side, dtype=np.float64)) for side in zip(*known, strict=True))
    if len(known) < min(left.shape[1], right.shape[1]):
        notice("the dictionary has fewer pairs than the vectors have dimensions, so the alignment is partly arbitrary")
    U, _, V_transposed = torch.linalg.svd(left.T @ right, full_matrices=False)
    return (U @ V_transposed).float()


def _known_pairs(
    source: WordVectors, target: WordVectors, pairs: list[tuple[str, str]]
) -> list[tuple[np.ndarray, np.ndarray]]:
    found = ((_in_any_case(source, left), _in_any_case(target, right)) for left, right in pairs)
    return [(left, right) for left, right in found if left is not None and right is not None]


def _in_any_case(vectors: WordVectors, word: str) -> np.ndarray | None:
    """Dictionaries are often in lower case, where German nouns, say, never are."""
    return next((vectors.known[each] for each in (word, word.lower(), word.title()) if each in vectors.known), None)

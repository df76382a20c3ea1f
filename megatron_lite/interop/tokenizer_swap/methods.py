"""The ways to make the new rows. Those that a method leaves unset are then sampled like the old ones."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from megatron_lite.interop.tokenizer_swap.alignment import read_dictionary, rotation_between
from megatron_lite.interop.tokenizer_swap.options import SwapOptions
from megatron_lite.interop.tokenizer_swap.overlap import find_overlap
from megatron_lite.interop.tokenizer_swap.rows import NewEmbeddings
from megatron_lite.interop.tokenizer_swap.vectors import by_spelling, by_word, load_vectors, train_vectors
from megatron_lite.interop.tokenizer_swap.vocabulary import Token
from megatron_lite.utils.errors import DataError, UserError

RANDOM_DEVIATION = 0.02
WECHSEL_NEIGHBOURS, WECHSEL_TEMPERATURE = 10, 0.1


def random(rows: NewEmbeddings, options: SwapOptions) -> None:
    rows.sample(rows.unset, 0.0, RANDOM_DEVIATION)


def mean(rows: NewEmbeddings, options: SwapOptions) -> None:
    rows.sample_like(rows.unset, rows.old.tokens, options.deviation_factor)


def zipf(rows: NewEmbeddings, options: SwapOptions) -> None:
    """An id is roughly a rank by frequency, so the row of the same id predicts about as often."""
    rows.copy({id_: id_ for id_ in rows.new.tokens if id_ in rows.old.tokens})
    random(rows, options)


def heuristic(rows: NewEmbeddings, options: SwapOptions) -> None:
    """Copy shared tokens. Sample the others like the old ones of the same script and place in a word."""
    rows.copy(find_overlap(rows.old, rows.new, options.match))
    old_groups, new_groups = defaultdict(list), defaultdict(list)
    for id_, token in rows.old.tokens.items():
        old_groups[_group_of(token)].append(id_)
    for id_ in sorted(rows.unset):
        new_groups[_group_of(rows.new.tokens[id_])].append(id_)
    for group, ids in new_groups.items():
        if len(old_groups[group]) > 1:  # one row has no deviation, and would make all of them equal
            rows.sample_like(ids, old_groups[group], options.deviation_factor)


def focus(rows: NewEmbeddings, options: SwapOptions) -> None:
    """Dobler and de Melo 2023: copy shared tokens, and make each other one from those that are used like it."""
    overlap = find_overlap(rows.old, rows.new, options.match)
    rows.copy(overlap)
    if not rows.unset:
        return
    if options.text:
        vectors = by_spelling(rows.new, train_vectors(rows.new, options))
    elif options.token_vectors:
        vectors = by_spelling(rows.new, load_vectors(options.token_vectors))
    elif options.vectors:
        vectors = by_word(rows.new, load_vectors(options.vectors))
    else:
        raise UserError("--method focus needs --text in the new language, or else --token-vectors or --vectors.")
    anchors, others = vectors.among(overlap), vectors.among(rows.unset)
    if not anchors.ids or not others.ids:
        raise DataError(
            f"Only {len(anchors.ids):,} shared tokens and {len(others.ids):,} new ones have a vector, and FOCUS needs "
            "both. Give more text or a lower --min-count, or vectors that fit the new tokenizer."
        )
    rows.combine(others, anchors._replace(ids=[overlap[id_] for id_ in anchors.ids]), sparsemax)


def wechsel(rows: NewEmbeddings, options: SwapOptions) -> None:
    """Minixhofer et al. 2022: align the two languages' word vectors, and make each token from its nearest old ones."""
    assert options.source_vectors and options.vectors and options.dictionary
    pairs = read_dictionary(options.dictionary)
    source, target = load_vectors(options.source_vectors), load_vectors(options.vectors)
    rotation = rotation_between(source, target, pairs)
    rows.copy(find_overlap(rows.old, rows.new, match=()))
    old, new = by_word(rows.old, source), by_word(rows.new, target).among(rows.unset)
    if not old.ids or not new.ids:
        raise DataError(
            f"Only {len(old.ids):,} old tokens and {len(new.ids):,} new ones have a vector. "
            "Give fastText .bin models, whose character n-grams cover every token."
        )
    rows.combine(new, old._replace(values=old.values @ rotation), _softmax_of_nearest)


METHODS: dict[str, Callable[[NewEmbeddings, SwapOptions], None]] = {
    method.__name__: method for method in (random, mean, zipf, heuristic, focus, wechsel)
}


def sparsemax(scores: Tensor) -> Tensor:
    """max(scores - t, 0) along the last axis, with the t that makes them add up to 1.

    Newton's method approaches t from below and is exact after a few steps, where sorting would cost far more.
    """
    scores = scores - scores.amax(-1, keepdim=True)
    threshold, earlier = torch.full_like(scores[..., :1], -1.0), None
    while True:
        weights = (scores - threshold).clamp_min_(0)
        support = weights.sign().sum(-1, keepdim=True)
        if earlier is not None and torch.equal(support, earlier):
            return weights
        threshold, earlier = threshold + (weights.sum(-1, keepdim=True) - 1).clamp_min(0) / support, support


def _softmax_of_nearest(cosines: Tensor) -> Tensor:
    nearest, places = cosines.topk(min(WECHSEL_NEIGHBOURS, cosines.shape[1]))
    return torch.zeros_like(cosines).scatter_(1, places, (nearest / WECHSEL_TEMPERATURE).softmax(-1))


def _group_of(token: Token) -> tuple[str, bool]:
    """A letter's Unicode name begins with its script, as in LATIN, ARABIC or CJK."""
    if token.word is None:
        return "bytes", token.begins_word
    scripts = Counter(unicodedata.name(letter, "").partition(" ")[0] for letter in token.word if letter.isalpha())
    return scripts.most_common(1)[0][0] if scripts else "symbols", token.begins_word

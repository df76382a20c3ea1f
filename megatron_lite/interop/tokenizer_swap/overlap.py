"""Which new tokens the old vocabulary has too."""

from collections import defaultdict
from collections.abc import Collection

from megatron_lite.interop.tokenizer_swap.vocabulary import Token, TokenKind, Vocabulary


def find_overlap(old: Vocabulary, new: Vocabulary, match: Collection[str]) -> dict[int, int]:
    """The old id of each new id that has one. Special tokens are matched whatever `match` is."""
    alike: dict[str | bytes, list[int]] = defaultdict(list)
    for id_, token in old.tokens.items():
        alike[_loose_form(token)].append(id_)

    overlap = {}
    for id_, token in new.tokens.items():
        is_loose = "fuzzy" in match or ("symbols" in match and _is_symbol(token))
        is_exact = "exact" in match or token.kind == TokenKind.SPECIAL
        candidates = [
            (_distance(token, other := old.tokens[each]), other.kind, each)
            for each in alike.get(_loose_form(token), ())
            if is_loose or (is_exact and old.tokens[each].content == token.content)
        ]
        if candidates:
            overlap[id_] = min(candidates)[-1]

    # The marks around a document go by their role, since every family spells them differently.
    before, after = old.tokenizer, new.tokenizer
    if after.bos_id is not None and after.bos_id != after.eod_id:
        overlap[after.bos_id] = before.eod_id if before.bos_id is None else before.bos_id
    # A chat model and its base have both end tokens, and each keeps its own row.
    if after.eod_id not in overlap or before.eod_token not in after.special_tokens:
        overlap[after.eod_id] = before.eod_id
    return overlap


def _loose_form(token: Token) -> str | bytes:
    return token.word.casefold() if token.word and token.kind != TokenKind.SPECIAL else token.content


def _is_symbol(token: Token) -> bool:
    """A number, punctuation or whitespace."""
    return token.word is not None and not any(map(str.isalpha, token.word))


def _distance(token: Token, other: Token) -> tuple[bool, ...]:
    """The same bytes are nearest, and among those the very same entry. Then the word start counts before the case."""
    return (
        token.content != other.content,
        token != other,
        token.begins_word != other.begins_word,
        token.word != other.word,
    )

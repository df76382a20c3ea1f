"""Check a tokenizer's ids against transformers', special tokens included."""

from collections.abc import Callable, Iterator
from typing import Any

from megatron_lite.data import Tokenizer
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import say

PLAIN_TEXTS = ("It's 1984:  the naïve\tfox (狐) jumps.\n\n    return x", " one  12345\n", "a")


def compare_tokenizers(ours: Tokenizer, theirs: Any, rows: int, advice: str, prepend_bos: bool | None = None) -> None:
    if difference := first_difference(ours, theirs, ours.encode_prompt, rows, prepend_bos):
        raise CheckpointError(f"the tokenizer differs from transformers': {difference}. Nothing was written. {advice}")
    say("The tokenizer agrees with transformers', special tokens included.")


def first_difference(
    ours: Tokenizer, theirs: Any, encode: Callable[[str], list[int]], rows: int, prepend_bos: bool | None = None
) -> str | None:
    """Tokens beyond the `rows` of the model's embedding are not compared."""
    for role, id_ in (("eos", ours.eod_id), ("bos", ours.bos_id)):
        if (their_id := getattr(theirs, f"{role}_token_id")) not in (None, id_) and their_id < rows:
            return f"{role.upper()} is {id_} here and {their_id} there"
    begin = [ours.bos_id] * ours.begins_with_bos(prepend_bos)
    for text in _texts(ours, theirs, rows):
        if (here := [*begin, *encode(text), *ours.appended_ids]) != (there := theirs.encode(text)):
            return f"{text!a} is {here} here and {there} there"
    return None


def _texts(ours: Tokenizer, theirs: Any, rows: int) -> Iterator[str]:
    yield from PLAIN_TEXTS
    added = (token.content for id_, token in theirs.added_tokens_decoder.items() if id_ < rows)
    for token in dict.fromkeys((*added, *ours.special_tokens)):
        yield f"{token}the cat {token} sat{token}"

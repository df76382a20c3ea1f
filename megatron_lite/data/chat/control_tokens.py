"""Keep a template's control tokens apart from text in a message that only looks like one.

Before rendering, each such text is disguised: its first character moves to a private-use plane. Afterwards the two
forms are swapped, and the result goes to a tokenizer that knows the control tokens only in disguise. No length
changes, so positions in the rendered text hold throughout.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from megatron_lite.data.chat.conversation import Conversation
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.data.tokenizers.conversion import as_backend
from megatron_lite.utils.errors import DataError

_PRIVATE_PLANE = 0x100000


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # in characters


class ControlTokens:
    """The tokenizer's special tokens, and those of its other added tokens that the template spells, as `<think>`."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._backend = as_backend(tokenizer, tokenizer.adds_bos)  # what an export gives to transformers
        self._added = self._backend.get_added_tokens_decoder()
        special = tokenizer.special_tokens
        spelled = {each.content: id_ for id_, each in self._added.items() if each.content.strip() in template}
        self.ids = {token: id_ for token, id_ in (spelled | special).items() if token.strip()}
        self.pattern, self._special = _any_of(self.ids), _any_of(special.keys() & self.ids.keys())
        self._special_ids = set(special.values()) - {tokenizer.token_id(tokenizer.named_tokens.get("unk_token", ""))}
        self._swapped = {token: _disguised(token) for token in self.ids}
        self._swapped |= {disguised: token for token, disguised in self._swapped.items()}
        self._either = _any_of(self._swapped)

    def disguise(self, conversation: Conversation) -> Conversation:
        """An assistant may write the tokens that are not special: its reasoning and tool calls are made of them."""
        messages = [
            _disguise_in(message, self._special if message["role"] == "assistant" else self.pattern)
            for message in conversation.messages
        ]
        tools, variables = _disguise_in([conversation.tools, conversation.variables], self.pattern)
        return replace(conversation, messages=messages, tools=tools, variables=variables)

    def tokenize(self, rendered: str) -> Tokens:
        """`rendered` is from a disguised conversation."""
        if rendered.isascii() or ord(max(rendered)) < _PRIVATE_PLANE:
            return _encode(self._backend, rendered)
        backend, true_ids = self._in_disguise
        ids, offsets = _encode(backend, self._either.sub(lambda found: self._swapped[found[0]], rendered))
        for id_, (start, end) in zip(ids, offsets, strict=True):
            if id_ in self._special_ids and id_ not in true_ids and rendered[start:end].strip() in self._swapped:
                raise DataError(f"this tokenizer cannot spell {self._backend.id_to_token(id_)} as ordinary text")
        return Tokens([true_ids.get(id_, id_) for id_ in ids], offsets)

    @cached_property
    def _in_disguise(self) -> tuple[Any, dict[int, int]]:
        """With the true id of each of its added tokens."""
        backend: Any = tokenizers.Tokenizer.from_str(
            json.dumps(json.loads(self._backend.to_str()) | {"added_tokens": []})
        )
        spellings = {id_: self._swapped.get(each.content, each.content) for id_, each in self._added.items()}
        options = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [
                tokenizers.AddedToken(spellings[id_], **{name: getattr(each, name) for name in options})
                for id_, each in self._added.items()
            ]
        )
        return backend, {backend.token_to_id(spelling): id_ for id_, spelling in spellings.items()}


def _encode(backend: Any, text: str) -> Tokens:
    try:
        encoding = backend.encode(text, add_special_tokens=False)
    except Exception as error:  # the library has no class of its own
        raise DataError(f"the tokenizer fails on this conversation ({error})") from None
    return Tokens(encoding.ids, encoding.offsets)


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _disguised(token: str) -> str:
    return chr(_PRIVATE_PLANE + ord(token[0]) % 0xFFFE) + token[1:]


def _disguise_in(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(lambda found: _disguised(found[0]), value)
    if isinstance(value, dict):
        return {_disguise_in(key, pattern): _disguise_in(each, pattern) for key, each in value.items()}
    return [_disguise_in(each, pattern) for each in value] if isinstance(value, list) else value

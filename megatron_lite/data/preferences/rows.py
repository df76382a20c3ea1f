"""The rows of published preference datasets, as conversations or as plain text."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from megatron_lite.config.data import DataConfig
from megatron_lite.data.chat.conversation import Conversation, conversation_of
from megatron_lite.data.chat.encoding import ChatEncoder
from megatron_lite.data.readers import Labelled
from megatron_lite.data.readers.records import BadRecord, is_unicode
from megatron_lite.data.token_file import NOT_LEARNED
from megatron_lite.data.tokenizers import Tokenizer

PROMPT, PAIR, COMPLETION, LABEL = "prompt", ("chosen", "rejected"), "completion", "label"

_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from|value)"')
_LABELS: dict[Any, float] = {True: 1.0, False: -1.0, -1: -1.0, "true": 1.0, "false": -1.0, "1": 1.0, "0": -1.0}


def holds_messages(value: Any) -> bool:
    """A table may hold them as JSON text."""
    return isinstance(value, list) or (isinstance(value, str) and _JSON_MESSAGES.match(value) is not None)


def pair_of(fields: Mapping[str, Any]) -> tuple[Conversation, ...]:
    """The messages that both conversations begin with are the prompt."""
    pair = [conversation_of(_decoded(fields), key, PROMPT) for key in PAIR]
    shared = min(_shared_length(*(each.messages for each in pair)), *map(_last_answer, pair))
    return tuple(replace(each, first_trained=max(each.first_trained, shared)) for each in pair)


def rated_completion_of(fields: Mapping[str, Any]) -> tuple[Conversation, ...]:
    conversation = conversation_of(_decoded(fields), COMPLETION, PROMPT)
    first_trained = conversation.first_trained or _last_answer(conversation)
    return (replace(conversation, first_trained=first_trained, reward=_reward(fields)),)


def pair_of_texts(fields: Mapping[str, Any]) -> tuple[Conversation, ...]:
    """Without a prompt, it is the whole words that both texts begin with."""
    texts = [_text(fields, key) for key in PAIR]
    if fields.get(PROMPT) is not None:
        return tuple(_as_turns(_text(fields, PROMPT), text) for text in texts)
    shared = texts[0][: _shared_length(*texts)]
    prompt = shared[: len(shared) - re.match(r"\S*\s*", shared[::-1]).end()]  # type: ignore[union-attr]
    return tuple(_as_turns(prompt, text[len(prompt) :]) for text in texts)


def rated_text_of(fields: Mapping[str, Any]) -> tuple[Conversation, ...]:
    return (replace(_as_turns(_text(fields, PROMPT), _text(fields, COMPLETION)), reward=_reward(fields)),)


class TextEncoder(ChatEncoder):
    """With no template: a prompt and its completion are one document, which begins and ends as raw text does."""

    def __init__(self, tokenizer: Tokenizer, data: DataConfig) -> None:
        has_bos = tokenizer.adds_bos if data.prepend_bos is None else data.prepend_bos
        self._before = [tokenizer.bos_id] if has_bos and tokenizer.bos_id is not None else []
        self._tokenizer, self._after = tokenizer, [tokenizer.eod_id] * data.append_eod

    def encode_one(self, conversation: Conversation) -> Labelled:
        prompt, completion = (message["content"] for message in conversation.messages)
        prompt_ids, whole = self._tokenizer.encode_batch([prompt, prompt + completion])
        ids = np.array([*self._before, *whole, *self._after], np.int32)
        first_trained = max(1, len(self._before) + _shared_length(prompt_ids, whole))
        return Labelled(ids, np.where(np.arange(len(ids)) < first_trained, np.int32(NOT_LEARNED), ids))


def _decoded(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Messages in JSON text would be taken for one turn's words."""
    decoded = dict(fields)
    for key in (PROMPT, *PAIR, COMPLETION):
        if isinstance(value := fields.get(key), str) and holds_messages(value):
            with suppress(ValueError, RecursionError):
                decoded[key] = json.loads(value)
    return decoded


def _as_turns(prompt: str, completion: str) -> Conversation:
    return Conversation([{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}])


def _text(fields: Mapping[str, Any], key: str) -> str:
    if key not in fields:
        raise BadRecord(f"there is no key '{key}' (it has {', '.join(map(repr, list(fields)[:10])) or 'none'})")
    if isinstance(text := fields[key], BadRecord):
        raise text
    if not (isinstance(text, str) and is_unicode(text)):
        raise BadRecord(f"'{key}' is {text!a:.40}, and not text like the rest of this dataset")
    return text


def _reward(fields: Mapping[str, Any]) -> float:
    label = fields.get(LABEL)
    label = label.strip().lower() if isinstance(label, str) else label
    if not isinstance(label, str | int | float) or label not in _LABELS:
        found = f"'{LABEL}' is {label!r:.40}" if LABEL in fields else f"there is no key '{LABEL}'"
        raise BadRecord(f"{found}; it must be true for a desirable completion, and false for another")
    return _LABELS[label]


def _last_answer(conversation: Conversation) -> int:
    return max((number for number, each in enumerate(conversation.messages) if each["role"] == "assistant"), default=0)


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((number for number, (one, other) in pairs if one != other), min(len(first), len(second)))

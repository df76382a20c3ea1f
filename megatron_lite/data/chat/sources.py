"""Open a raw dataset of conversations, by way of token and label files in the cache."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from megatron_lite.config.data import ChatLoss, DataConfig
from megatron_lite.data.chat.conversation import Conversation, conversation_key, conversation_of
from megatron_lite.data.chat.encoding import ChatEncoder
from megatron_lite.data.chat.files import write_conversations
from megatron_lite.data.chat.rewards import read_rewards
from megatron_lite.data.inputs import Inputs, checked_source, origin_of_tokens
from megatron_lite.data.readers import Reading, find_inputs, read_placed_records
from megatron_lite.data.readers.fields import first_fields
from megatron_lite.data.readers.remote import is_url
from megatron_lite.data.source import Source
from megatron_lite.data.token_file import TokenFile
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.files import write_text_atomically

Parser = Callable[[Mapping[str, Any]], tuple[Conversation, ...]]

_VERSION = 1  # raise it when the same conversations give other tokens or labels
_INERT_KEYS = {
    **dict.fromkeys(("prepend_bos", "append_eod"), "the chat template begins and ends each conversation"),
    "use_labels": "the labels of conversations follow from chat_loss",
    "token_dtype": "the data has no headerless token file",
}


def holds_conversations(given: str, data: DataConfig) -> bool:
    """By its first row, with nothing tokenised. False for data that is not on this machine."""
    with suppress(DataError):
        return not is_url(given) and conversation_key(first_fields(find_inputs(given)), data.jsonl_key) is not None
    return False


def open_if_conversations(inputs: Inputs, data: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Source | None:
    if (key := conversation_key(first_fields(inputs.paths), data.jsonl_key)) is None:
        return None

    def parse(fields: Mapping[str, Any]) -> tuple[Conversation, ...]:
        return (conversation_of(fields, key, "prompt" if key == "completion" else None),)

    return open_conversations(inputs, data, tokenizer, vocab_size, parse, key, data.chat_loss)[0][0]


def open_conversations(
    inputs: Inputs,
    data: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    parse: Parser,
    key: Any,
    loss: ChatLoss,
    encoder: ChatEncoder | None = None,
) -> tuple[list[Source], np.ndarray | None]:
    """A source for each conversation that `parse` makes of a row, and the first one's rewards if it has any.

    `key` stands in the cache for `parse`, and for any `encoder` that takes the chat template's place.
    """
    name, cache = inputs.name, inputs.cache
    if data.pack_impl == "prepacked":
        raise DataError(f"{name} holds conversations, which are not packed yet. Remove pack_impl: prepacked.")

    def prefixes(stem: Path, count: int) -> list[tuple[Path, Path]]:
        return [(Path(f"{stem}-{number}"), Path(f"{stem}-{number}-labels")) for number in range(count)]

    def build(stem: Path) -> None:
        encode, rewards = encoder or ChatEncoder(tokenizer, loss), Path(f"{stem}-rewards")
        reading = Reading([None], tokenizer.vocab_size, tokenizer.eod_id, parse=parse)
        count = len(next(read_placed_records(inputs.paths, reading), ("", [None]))[1])
        written = write_conversations(inputs.paths, reading, encode, prefixes(stem, count), [rewards], name)
        write_text_atomically(Path(f"{stem}.json"), json.dumps({"count": count, "has_rewards": rewards in written}))

    def load(stem: Path) -> tuple[list[list[TokenFile]], np.ndarray | None]:
        summary = json.loads(Path(f"{stem}.json").read_bytes())
        files = [list(map(TokenFile.open, pair)) for pair in prefixes(stem, summary["count"])]
        return files, read_rewards(Path(f"{stem}-rewards")) if summary["has_rewards"] else None

    chat = [tokenizer.settings.templates, tokenizer.named_tokens, loss, key, _VERSION]
    entry = [*inputs.content(), tokenizer.fingerprint, chat]
    files, rewards = cache.fetch(
        "conversations", entry, load, build, f"Tokenising {name}", origin_of_tokens(name, tokenizer)
    )
    sources = [
        checked_source(name, tokens, cache, data, vocab_size).with_labels(
            checked_source(f"the labels of {name}", labels, cache, data, vocab_size, labels=True)
        )
        for tokens, labels in files
    ]
    facts: dict[str, Any] = {"raw_files": inputs.raw_files}
    facts |= {} if encoder else {"holds_conversations": True, "inert_keys": _INERT_KEYS}
    return [replace(source, **facts) for source in sources], rewards

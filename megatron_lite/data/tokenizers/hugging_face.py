"""Tokenizers run by the `tokenizers` library: `tokenizer.json`, and GPT-2's vocabulary with its merges."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.tokenizers.base import END_OF_TEXT, Tokenizer, UnencodableText
from megatron_lite.data.tokenizers.settings import Settings


class HuggingFaceTokenizer(Tokenizer):
    saved_type = "HFTokenizer"
    saved_file = "tokenizer.json"

    def __init__(self, config: TokenizerConfig, backend: Any, settings: Settings | None = None) -> None:
        backend.no_truncation()  # a tokenizer.json can ask for both, and would cut documents short
        backend.no_padding()
        if config.tokenizer_type == "HFGPT2Tokenizer":
            backend.add_special_tokens(["<|padding|>"])
        self.backend, self.settings = backend, settings or Settings()
        self.vocab_size = max(backend.get_vocab().values()) + 1

        named = self.settings.named
        probe = backend.encode("a")
        leading = probe.tokens[0] if probe.special_tokens_mask[:1] == [1] else None
        self._choose_markers(
            config,
            ends=[END_OF_TEXT, named.get("eos_token"), "<|end_of_text|>", "</s>", "<eos>"],
            begins=[leading, named.get("bos_token"), "<|begin_of_text|>", "<s>", "<bos>"],
        )
        self.adds_bos = leading is not None
        last_of_text = max((n for n, is_added in enumerate(probe.special_tokens_mask) if not is_added), default=0)
        self.appended_ids = probe.ids[last_of_text + 1 :]

    def encode_prompt(self, text: str) -> list[int]:
        try:
            return self.with_special_tokens.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the library has no class of its own
            raise UnencodableText(f"the tokenizer fails on the text {text[:40]!a} ({error})", 0) from None

    @cached_property
    def with_special_tokens(self) -> Any:
        """The backend, knowing also those special tokens that its file has only as ordinary ones."""
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        if not (missing := [token for token in self.special_tokens if token not in added]):
            return self.backend
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens(missing)
        return backend

    def spellings(self) -> dict[int, str]:
        return {id_: token for token, id_ in self.backend.get_vocab().items()}

    def _own_special_tokens(self) -> list[str]:
        return [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def token_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def _serialize(self) -> bytes:
        return self.backend.to_str().encode()

    def _content(self) -> Any:
        parts = json.loads(self._serialize())
        return [parts[name] for name in ("added_tokens", "normalizer", "pre_tokenizer", "model")]


def read_tokenizer_json(file: Path) -> Any:
    return tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))


def read_gpt2_files(vocabulary: Path, merges: Path) -> Any:
    lines = merges.read_text(encoding="utf-8-sig").split("\n")
    pairs = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    model = tokenizers.models.BPE(json.loads(vocabulary.read_bytes()), [(left, right) for left, right in pairs])
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend

"""Any of our tokenizers in the form of the `tokenizers` library, which exports and chat templates use."""

import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from megatron_lite.data.tokenizers.base import Tokenizer, byte_level_spelling
from megatron_lite.data.tokenizers.hugging_face import HuggingFaceTokenizer
from megatron_lite.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megatron_lite.data.tokenizers.tiktoken_ranks import TiktokenTokenizer
from megatron_lite.utils.extras import import_extra


def as_backend(tokenizer: Tokenizer, adds_bos: bool) -> Any:
    """A new `tokenizers.Tokenizer` that gives the ids of `encode_prompt`."""
    if isinstance(tokenizer, HuggingFaceTokenizer):
        backend = tokenizers.Tokenizer.from_str(tokenizer.with_special_tokens.to_str())
    else:
        backend = (
            _from_sentencepiece(tokenizer) if isinstance(tokenizer, SentencePieceTokenizer) else _from_ranks(tokenizer)
        )
        backend.add_special_tokens(list(tokenizer.special_tokens))
    if adds_bos == tokenizer.adds_bos:
        return backend
    before = [tokenizer.bos_id] if adds_bos and tokenizer.bos_id is not None else []
    parts = json.loads(backend.to_str())
    parts["post_processor"] = _template(before, tokenizer.appended_ids, backend.id_to_token)
    return tokenizers.Tokenizer.from_str(json.dumps(parts))


def _template(before: Sequence[int], after: Sequence[int], spell: Callable[[int], str | None]) -> dict[str, Any]:
    """As JSON, since the library's own notation cannot spell every token."""

    def frame(text: str, type_id: int) -> list[Any]:
        first, last = (
            [{"SpecialToken": {"id": spell(id_), "type_id": type_id}} for id_ in ids] for ids in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": type_id}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": frame("A", 0),
        "pair": frame("A", 0) + frame("B", 1),
        "special_tokens": {
            spell(id_): {"id": spell(id_), "ids": [id_], "tokens": [spell(id_)]} for id_ in (*before, *after)
        },
    }


def _from_sentencepiece(tokenizer: SentencePieceTokenizer) -> Any:
    transformers = import_extra("transformers", extra="hf", needed_for="converting a SentencePiece model")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "tokenizer.model").write_bytes(tokenizer.backend.serialized_model_proto())
        return transformers.PreTrainedTokenizerFast.from_pretrained(folder).backend_tokenizer


def _from_ranks(tokenizer: Tokenizer) -> Any:
    """Byte-level BPE in which, as in tiktoken, two neighbours merge in the order of their result's rank."""
    ranks = tokenizer.ranks if isinstance(tokenizer, TiktokenTokenizer) else {}
    merges = [
        (byte_level_spelling(token[:cut]), byte_level_spelling(token[cut:]))
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    vocabulary = {spelling: id_ for id_, spelling in tokenizer.spellings().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    if isinstance(tokenizer, TiktokenTokenizer):
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(tokenizer.backend._pat_str), "isolated"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), tokenizers.decoders.ByteLevel()
    return backend

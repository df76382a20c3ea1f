"""Any of our tokenizers as files that `AutoTokenizer` loads, in transformers 4 and 5."""

import json
from pathlib import Path
from typing import Any

from megatron_lite.data import Tokenizer
from megatron_lite.data.tokenizers.conversion import as_backend
from megatron_lite.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megatron_lite.data.tokenizers.settings import SETTINGS_FILE
from megatron_lite.interop.hf_folder import write_json


def write_tokenizer(tokenizer: Tokenizer, folder: Path, prepend_bos: bool | None = None) -> None:
    """`prepend_bos` is the run's: the export begins a text as training did."""
    parts = json.loads(as_backend(tokenizer, tokenizer.begins_with_bos(prepend_bos)).to_str())
    merges = parts["model"].get("merges", [])
    if merges and not any(" " in token for pair in merges for token in pair):
        parts["model"]["merges"] = list(map(" ".join, merges))  # tokenizers before 0.20 reads no other form
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(parts, ensure_ascii=False), encoding="utf-8")
    if isinstance(tokenizer, SentencePieceTokenizer):  # for readers other than transformers
        tokenizer.save(folder)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would alter the file
        "model_input_names": ["input_ids", "attention_mask"],  # transformers 4 would add one that `generate` refuses
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / SETTINGS_FILE, {**settings, **tokenizer.named_tokens, **tokenizer.settings.carried})


def token_ids(tokenizer: Tokenizer | None) -> dict[str, Any]:
    """For `config.json` and `generation_config.json`. Left out, they would default to some other model's."""
    if tokenizer is None:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    stop_ids, pad = tokenizer.stop_ids, tokenizer.named_tokens.get("pad_token")
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": list(stop_ids) if len(stop_ids) > 1 else stop_ids[0],
        "pad_token_id": pad and tokenizer.token_id(pad),
    }


def generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """A model may pad and begin with ids that its tokenizer gives no such role."""
    ids, own = token_ids(tokenizer), tokenizer.settings.generation
    return ids | {key: value for key, value in own.items() if ids.get(key) is None or key == "pad_token_id"}

"""What every export to transformers holds: a config, the tensors, and the tokenizer with its generation config."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import Weights
from megatron_lite.data.tokenizers.settings import GENERATION_FILE
from megatron_lite.interop.comparison import import_transformers
from megatron_lite.interop.hf_folder import write_json, write_shards
from megatron_lite.interop.hf_tokenizer import generation_config, token_ids, write_tokenizer
from megatron_lite.interop.hf_tokenizer_check import compare_tokenizers
from megatron_lite.interop.output import new_folder
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice

SHARD_BYTES = 1 << 30


def in_dtype(stored: Weights, dtype: torch.dtype | None) -> Weights:
    """Without `dtype`, each tensor stays as it was stored."""

    def weights(name: str) -> Tensor:
        values = stored(name).to(dtype=dtype)
        if dtype == torch.float16 and values.isinf().any():
            raise CheckpointError(f"{name} has values beyond the range of fp16. Export it as bfloat16 or fp32")
        return values

    return weights


def write_export(
    checkpoint: Checkpoint,
    out: Path,
    keys: Mapping[str, Any],
    weights: Weights,
    tensors: Iterable[tuple[str, Tensor]],
    check: Callable[[Path], None] | None,
    shard_bytes: int = SHARD_BYTES,
    texts: Mapping[str, str] | None = None,
) -> None:
    """`keys` go to `config.json`, and `texts` are further files. `check` gets the folder before it becomes `out`."""
    tokenizer, prepend_bos = checkpoint.load_tokenizer(), checkpoint.config.get("prepend_bos")
    embedding = weights("embedding.weight")
    dtype, rows = str(embedding.dtype).removeprefix("torch."), len(embedding)
    del embedding
    with new_folder(out) as scratch:
        dtypes = {"dtype": dtype, "torch_dtype": dtype}  # the second is transformers 4's
        write_json(scratch / "config.json", {**token_ids(tokenizer), **keys, **dtypes})
        for name, text in (texts or {}).items():
            (scratch / name).write_text(text, encoding="utf-8")
        if tokenizer is None:
            notice(f"{checkpoint.path} holds no tokenizer, so the export has none")
        else:
            write_tokenizer(tokenizer, scratch, prepend_bos)
            write_json(scratch / GENERATION_FILE, generation_config(tokenizer))
        write_shards(scratch, tensors, shard_bytes)
        if check is not None:
            check(scratch)
            if tokenizer is not None:
                theirs = import_transformers("the check").AutoTokenizer.from_pretrained(
                    scratch, trust_remote_code=False
                )
                advice = "Export with --no-check, and tokenise with the original"
                compare_tokenizers(tokenizer, theirs, rows, advice, prepend_bos)

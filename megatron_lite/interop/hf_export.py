"""From a checkpoint to a transformers model."""

from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import stored_model
from megatron_lite.errors import CheckpointError, ConfigError
from megatron_lite.interop.architectures import architecture_of
from megatron_lite.interop.comparison import compare_logits
from megatron_lite.interop.hf_folder import write_json, write_shards
from megatron_lite.interop.hf_tokenizer import compare_tokenizers, write_tokenizer
from megatron_lite.interop.names import links
from megatron_lite.interop.output import new_folder
from megatron_lite.interop.settings import Inexpressible
from megatron_lite.notices import notice

SHARD_BYTES = 1 << 30


def export_model(
    checkpoint: Checkpoint,
    out: Path,
    dtype: torch.dtype | None = None,
    check: bool = True,
    shard_bytes: int = SHARD_BYTES,
) -> str:
    """Returns the name of transformers' class. Without `dtype`, each tensor stays as it was stored."""
    config, stored = stored_model(checkpoint)
    try:
        architecture = architecture_of(config)
        keys = architecture.their_keys(config)
    except Inexpressible as error:
        raise ConfigError(f"{checkpoint.path} has no counterpart in transformers: {error}") from None

    def weights(name: str) -> Tensor:
        values = stored(name).to(dtype=dtype)
        if dtype == torch.float16 and values.isinf().any():
            raise CheckpointError(f"{name} has values beyond the range of fp16. Export it as bfloat16 or fp32")
        return values

    tokenizer = checkpoint.load_tokenizer()
    keys |= {
        "dtype": str(weights("head.norm.weight").dtype).removeprefix("torch."),
        "bos_token_id": tokenizer and tokenizer.bos_id,
        "eos_token_id": tokenizer and tokenizer.eod_id,
        "pad_token_id": None,
    }
    with new_folder(out) as scratch:
        write_json(scratch / "config.json", keys)
        if tokenizer is None:
            notice(f"{checkpoint.path} holds no tokenizer, so the export has none")
        else:
            write_tokenizer(tokenizer, scratch)
        converted = (link.to_theirs(weights(link.ours)) for link in links(architecture.tensors, config))
        write_shards(scratch, (each for tensors in converted for each in tensors.items()), shard_bytes)
        if check:
            compare_logits(config, weights, scratch)
            if tokenizer is not None:
                compare_tokenizers(tokenizer, scratch)
    return architecture.class_name

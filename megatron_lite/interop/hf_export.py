"""From a checkpoint to a transformers model."""

from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import stored_model
from megatron_lite.data.tokenizers.settings import GENERATION_FILE
from megatron_lite.interop.architectures import architecture_of
from megatron_lite.interop.comparison import compare_logits, import_transformers
from megatron_lite.interop.hf_folder import write_json, write_shards
from megatron_lite.interop.hf_tokenizer import token_ids, write_tokenizer
from megatron_lite.interop.hf_tokenizer_check import compare_tokenizers
from megatron_lite.interop.layers import Inexpressible
from megatron_lite.interop.names import weight_mappings
from megatron_lite.interop.output import new_folder
from megatron_lite.interop.settings import Keys
from megatron_lite.utils.errors import CheckpointError, ConfigError
from megatron_lite.utils.notices import notice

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
    if own := sorted(config.registered_types):
        raise ConfigError(
            f"{checkpoint.path} cannot be exported: transformers has no class for a plugin's '{own[0]}' layers. "
            "megatron_lite.load_model gives the model as a PyTorch module"
        )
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

    tokenizer, prepend_bos = checkpoint.load_tokenizer(), checkpoint.config.get("prepend_bos")
    stored_dtype = str(weights("head.norm.weight").dtype).removeprefix("torch.")
    keys |= {
        "dtype": stored_dtype,
        "torch_dtype": stored_dtype,
        **token_ids(tokenizer),
    }  # the second is transformers 4's
    with new_folder(out) as scratch:
        write_json(scratch / "config.json", keys)
        if tokenizer is None:
            notice(f"{checkpoint.path} holds no tokenizer, so the export has none")
        else:
            write_tokenizer(tokenizer, scratch, prepend_bos)
            write_json(scratch / GENERATION_FILE, token_ids(tokenizer))
        converted = (
            mapping.to_theirs(weights(mapping.ours)) for mapping in weight_mappings(architecture.tensors, config)
        )
        write_shards(scratch, (each for tensors in converted for each in tensors.items()), shard_bytes)
        if check:
            compare_logits(config, weights, scratch)
            if tokenizer is not None:
                theirs = import_transformers("the check").AutoTokenizer.from_pretrained(
                    scratch, trust_remote_code=False
                )
                advice = "Export with --no-check, and tokenise with the original"
                compare_tokenizers(tokenizer, theirs, config.vocab_size, advice, prepend_bos)
    if setting := _misread_by_older_releases(keys):
        notice(f"{setting}, and then give other logits without an error. Load this export with transformers 5")
    return architecture.class_name


def _misread_by_older_releases(keys: Keys) -> str | None:
    if keys["model_type"] == "mistral" and keys["rope_scaling"]:
        return "older releases of transformers, such as 4.44, ignore a Mistral's rope_scaling"
    if keys.get("n_groups", 1) > 1:
        return "releases of transformers up to 4.57 can normalise Mamba-2's groups together"
    return None

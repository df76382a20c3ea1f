"""From a checkpoint to a transformers model."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import stored_model
from megatron_lite.interop.architectures import architecture_of, exported_form
from megatron_lite.interop.classifier import THEIR_SCORE_WEIGHT, classifier_class, classifier_keys, compare_scores
from megatron_lite.interop.comparison import compare_logits
from megatron_lite.interop.folding import Folding
from megatron_lite.interop.hf_output import SHARD_BYTES, in_dtype, write_export
from megatron_lite.interop.layers import Inexpressible, Keys
from megatron_lite.interop.names import weight_mappings
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.stack import SCORE_WEIGHT
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice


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
    folding = Folding(config)
    config, stored = folding.plain, folding.fold(stored)
    scores = config.score_head_size
    backbone = config.with_keys(score_head_size=0) if scores else config
    try:
        family, form = architecture_of(backbone), exported_form(backbone)
        class_name = classifier_class(family.model_type) if scores else family.class_name
    except Inexpressible as error:
        raise ConfigError(
            f"{checkpoint.path} fits no class of transformers: {error}. "
            "`export --remote-code` writes it with code of its own"
        ) from None
    if form.rms_norm_epsilon != config.rms_norm_epsilon and "rms_norm_epsilon" in config.function():
        notice(
            "transformers has no rms_norm_epsilon_placement: outside, so the export is an approximation, "
            "with its epsilon set to the square of rms_norm_epsilon"
        )
    keys, specs, converted = family.their_keys(form), LanguageModel(Build(config)).specs, in_dtype(stored, dtype)
    if scores:
        keys |= {"architectures": [class_name]} | classifier_keys(checkpoint, scores)

    def weights(name: str) -> Tensor:
        """A router's selection bias stays in fp32, there as here: rounding it would choose other experts."""
        return stored(name) if name in specs and specs[name].is_buffer else converted(name)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for mapping in weight_mappings(family.table(form), form):
            if not (scores and mapping.ours == "head.weight"):
                values = weights(mapping.ours) if mapping.ours in specs else torch.zeros(mapping.sharding.shape)
                yield from mapping.to_theirs(values).items()
        if scores:
            yield THEIR_SCORE_WEIGHT, weights(SCORE_WEIGHT)

    compare = partial(compare_scores if scores else compare_logits, folding.trained, folding.unfold(weights))
    write_export(checkpoint, out, keys, weights, tensors(), compare if check else None, shard_bytes)
    if setting := _misread_by_older_releases(keys):
        notice(f"{setting}, and then give other logits without an error. Load this export with transformers 5")
    if fault := _misread_by_llama_cpp(keys):
        notice(f"llama.cpp (as of b8646) {fault}, and then gives other tokens without an error")
    return class_name


def _misread_by_older_releases(keys: Keys) -> str | None:
    if keys["model_type"] == "mistral" and keys["rope_scaling"]:
        return "older releases of transformers, such as 4.44, ignore a Mistral's rope_scaling"
    if max(keys.get("n_groups", 1), keys.get("mamba_n_groups", 1)) > 1 and keys["model_type"] != "nemotron_h":
        return "releases of transformers up to 4.57 can normalise Mamba-2's groups together"
    if keys["model_type"] == "bamba" and "rope_parameters" in keys:
        return "releases of transformers before 5 rotate half of each of Bamba's heads, whatever the config says"
    return None


def _misread_by_llama_cpp(keys: Keys) -> str | None:
    if keys.get("position_embedding_type") == "rope" and "mamba" in keys["layer_types"]:
        return "ignores a Granite hybrid's rotary positions"
    if keys["model_type"] == "bamba" and keys.get("partial_rotary_factor", 1) < 1:
        return "rotates the wrong channels of a Bamba whose rotary_pct is below 1"
    return None

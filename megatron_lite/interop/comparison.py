"""Check a conversion against transformers' own logits."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.model import Weights, plain_model
from megatron_lite.config.layers.attention import AttentionConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.model import Context
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.extras import import_extra
from megatron_lite.utils.notices import say

COMPARED_TOKENS = 64
TOLERANCE = 1e-3


def import_transformers(needed_for: str) -> Any:
    transformers = import_extra("transformers", extra="hf", needed_for=needed_for)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def compare_logits(
    config: ModelConfig, weights: Weights, folder: Path, their_config: Any = None, model_class: Any = None
) -> None:
    """Run both models in fp32, one after the other, on random tokens that reach beyond any sliding window."""
    length = COMPARED_TOKENS
    if windows := [
        each.config.sliding_window_width or 0 for each in config.mixers if isinstance(each.config, AttentionConfig)
    ]:
        length = min(length + max(windows), config.max_position_embeddings)
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    ours, theirs = _our_logits(config, weights, tokens), _their_logits(folder, their_config, model_class, tokens)

    if config.expert_counts:  # between two nearly equal scores rounding chooses the expert, so a few tokens may differ
        nearest = (ours - theirs).norm(dim=-1).argsort()[: len(ours) - len(ours) // 16]
        ours, theirs = ours[nearest], theirs[nearest]
    # Against the logits' spread, since an offset that they all share means nothing.
    error = float((ours - theirs).norm() / (theirs - theirs.mean(-1, keepdim=True)).norm().clamp(min=1e-30))
    if not error <= TOLERANCE:
        cause = "It may have a setting that the conversion does not know"
        if config.rms_norm_epsilon_placement == "outside":
            cause = "transformers cannot put RMSNorm's epsilon outside the root. To accept that error, add --no-check"
        raise CheckpointError(
            f"the converted model's logits differ from transformers' (relative error {error:.1e}, allowed "
            f"{TOLERANCE:.0e}), so nothing was written. {cause}"
        )
    say(f"The logits agree with transformers' in fp32: relative error {error:.1e} on {length} tokens.")


@torch.no_grad()
def _our_logits(config: ModelConfig, weights: Weights, tokens: Tensor) -> Tensor:
    model, context = plain_model(config, weights, torch.device("cpu")), Context((1, tokens.shape[1]))
    assert model.head is not None
    return model.head(model.transform(tokens, context)[-COMPARED_TOKENS:], context)


@torch.no_grad()
def _their_logits(folder: Path, config: Any, model_class: Any, tokens: Tensor) -> Tensor:
    transformers = import_transformers("comparing the logits (--no-check skips that)")
    model_class, generation = model_class or transformers.AutoModelForCausalLM, transformers.GenerationConfig()
    model = load_their_model(folder, model_class, config=config, generation_config=generation)
    return model(tokens, use_cache=False, logits_to_keep=COMPARED_TOKENS).logits[0, -COMPARED_TOKENS:]


def load_their_model(folder: Path, model_class: Any, **options: Any) -> Any:
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"transformers finds no {missing[0]} in the model, so nothing was written")
    return model

"""A model with a score head, such as a reward model, as transformers' sequence classifier."""

from pathlib import Path
from typing import Any

import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.checkpoint.model import Weights, plain_model
from megatron_lite.config.model import ModelConfig
from megatron_lite.interop.comparison import COMPARED_TOKENS, TOLERANCE, import_transformers, load_their_model
from megatron_lite.interop.hf_tokenizer import token_ids
from megatron_lite.interop.layers import Inexpressible, Keys
from megatron_lite.model import Context
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice, say

THEIR_SCORE_WEIGHT = "score.weight"


def classifier_class(model_type: str) -> str:
    modeling = import_transformers("exporting a reward model").models.auto.modeling_auto
    if (name := modeling.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)) is None:
        raise Inexpressible(f"it has a score head, and there is no sequence classifier for {model_type}")
    return name


def classifier_keys(checkpoint: Checkpoint, outputs: int) -> Keys:
    """transformers scores the last token that is not padding, so a token that can end a text must not count as that."""
    tokenizer = checkpoint.load_tokenizer()
    pad = token_ids(tokenizer)["pad_token_id"]
    if tokenizer is None or pad in (None, tokenizer.eod_id, *tokenizer.stop_ids):
        pad = None
        notice(
            "the tokenizer has no padding token apart from its end tokens, so transformers will score one text at a "
            "time. For batches, pad with a token that no text ends in, and set the model's config.pad_token_id to it"
        )
    labels = {number: f"LABEL_{number}" for number in range(outputs)}
    return {"id2label": labels, "label2id": {name: number for number, name in labels.items()}, "pad_token_id": pad}


@torch.no_grad()
def compare_scores(config: ModelConfig, weights: Weights, folder: Path, model_class: Any = None) -> None:
    """Run both models in fp32, one after the other, on beginnings of some random tokens."""
    length = min(COMPARED_TOKENS, config.max_position_embeddings)
    tokens = torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    ends = list(range(length, 0, -max(1, length // 8)))

    model = plain_model(config, weights, torch.device("cpu"))
    assert model.head is not None and model.head.score is not None
    ours = model.head.score(model.head.norm(model.transform(tokens, Context((1, length)))))[[end - 1 for end in ends]]
    del model

    transformers = import_transformers("comparing the scores (--no-check skips that)")
    their_model = load_their_model(folder, model_class or transformers.AutoModelForSequenceClassification)
    their_model.config.pad_token_id = None  # a random token may be that one
    theirs = torch.cat([their_model(tokens[:, :end], use_cache=False).logits for end in ends])
    if not (error := float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30))) <= TOLERANCE:
        raise CheckpointError(
            f"the converted model's scores differ from transformers' (relative error {error:.1e}, allowed "
            f"{TOLERANCE:.0e}), so nothing was written. It may have a setting that the conversion does not know"
        )
    say(f"The scores agree with transformers' in fp32: relative error {error:.1e} on {len(ends)} sequences.")

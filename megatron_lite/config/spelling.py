"""Guess which key an unknown one stands for, without ever pointing to a key of another meaning."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

NAMES_ELSEWHERE = {
    name: ours
    for ours, names in {
        "gradient_clipping": "grad_clip max_grad_norm",
        "head_size": "head_dim kv_channels",
        "hidden_size": "d_model hidden_dim n_embd",
        "model_parallel_size": "tensor_model_parallel_size tensor_parallel_size",
        "num_attention_heads": "n_head n_heads num_heads",
        "num_kv_heads": "num_key_value_heads num_query_groups",
        "num_layers": "n_layer n_layers num_hidden_layers",
        "optimizer.params.lr": "learning_rate max_lr",
        "padded_vocab_size": "vocab_size",
        "pipe_parallel_size": "pipeline_model_parallel_size pipeline_parallel_size",
        "rms_norm_epsilon": "rms_norm_eps",
        "rotary_emb_base": "rope_theta rotary_base",
        "seq_length": "seq_len sequence_length",
        "train_batch_size": "global_batch_size",
        "train_iters": "max_steps train_steps",
        "train_micro_batch_size_per_gpu": "micro_batch_size train_micro_batch_size",
        "warmup_iters": "lr_warmup_iters warmup_steps",
    }.items()
    for name in names.split()
}
"""What Megatron-LM, transformers and others call our keys."""


def nearest_key(key: str, known: Iterable[str]) -> str | None:
    """The known key of which `key` is a misspelling. One with another word in it, as `exit_` for `save_`, is none."""
    key = key.lower().replace("-", "_")
    candidates = [each for each in sorted(known) if _is_misspelling(key, each)]
    return max(candidates, key=lambda each: _likeness(key, each), default=None)


def _is_misspelling(key: str, known: str) -> bool:
    words, known_words = key.split("_"), known.split("_")
    if len(key) > 2 * len(known) or re.findall(r"\d+", key) != re.findall(r"\d+", known):
        return False
    if "".join(words) == "".join(known_words) or sorted(words) == sorted(known_words):
        return True
    if len(words) == len(known_words):
        return all(_likeness(word, other) >= 0.75 for word, other in zip(words, known_words, strict=True))
    # A long name with one inner word left out.
    return len(words) >= 3 and any(words == known_words[:i] + known_words[i + 1 :] for i in range(2, len(words)))


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()

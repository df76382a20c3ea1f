"""Fold muP's multipliers into the weights, which gives the same logits from a model without muP."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from megatron_lite.checkpoint.model import Weights
from megatron_lite.config.layers.attention import AttentionConfig, LatentAttentionConfig
from megatron_lite.config.layers.shared import SharedKeys
from megatron_lite.config.model import ModelConfig


class _Scaling(NamedTuple):
    factor: float
    rows: int | None = None
    """The first so many, or all."""
    offset: float = 0.0
    """The model uses the stored value plus this, as a zero-centred gain does."""

    def of(self, values: Tensor, power: int) -> Tensor:
        values = values.float().clone()
        values[: self.rows].add_(self.offset).mul_(self.factor**power).sub_(self.offset)
        return values


class Folding:
    def __init__(self, config: ModelConfig) -> None:
        # A tied matrix can take only one factor. The final norm takes the rest, if it has an ordinary gain.
        has_gain = config.norm != "non_parametric_layernorm" and not config.zero_centered_norm
        self._unties = not (config.no_weight_tying or has_gain) and config.mup_logit_factor != config.mup_token_factor
        self.trained = config.with_keys(no_weight_tying=True) if self._unties else config
        """The model with muP, for the weights that `unfold` gives."""
        self.plain = _without_mup(self.trained)
        """The model for the weights that `fold` gives."""
        scalings = [*_of_the_ends(self.trained), *_of_attention(config)]
        self._scalings = {name: each for name, each in scalings if each.factor != 1}

    def fold(self, stored: Weights) -> Weights:
        """Each tensor keeps its dtype."""

        def weights(name: str) -> Tensor:
            values = stored("embedding.weight" if self._unties and name == "head.weight" else name)
            return self._scalings[name].of(values, 1).to(values.dtype) if name in self._scalings else values

        return weights

    def unfold(self, folded: Weights) -> Weights:
        """For the check of an export, which so tests the folding, but not the rounding to the export's dtype."""
        return lambda name: self._scalings[name].of(folded(name), -1) if name in self._scalings else folded(name)


def _without_mup(config: ModelConfig) -> ModelConfig:
    """What no weight can take stays in a key: the factors of sinusoids, and of queries whose norm has no gain."""
    if not config.use_mup and config.mup_rp_embedding_mult == 1:
        return config
    keys = {key: config.default_of(key) for key in type(config).model_fields if key.startswith(("mup_", "use_mup"))}
    if config.pos_emb == "sinusoidal":
        keys["mup_rp_embedding_mult"] = config.mup_position_factor

    def unfolded_scale(layer: SharedKeys) -> dict[str, Any]:
        if isinstance(layer, AttentionConfig) and not any(_of_queries(layer, 1.0)):
            return {"attention_scale": layer.softmax_scale}
        return {}

    if any(unfolded_scale(each.config) for each in config.mixers):
        keys |= config.keys_in_layers(unfolded_scale)
    return config.with_keys(**keys)


def _of_the_ends(config: ModelConfig) -> Iterator[tuple[str, _Scaling]]:
    """Names that the model does not have are never asked for."""
    yield "embedding.weight", _Scaling(config.mup_token_factor)
    yield "embedding.positions", _Scaling(config.mup_position_factor)
    if config.no_weight_tying:
        yield "head.weight", _Scaling(config.mup_logit_factor)
    else:
        rest = config.mup_logit_factor / config.mup_token_factor
        yield from _of_norm("head.norm", config, rest)
        yield "head.score.weight", _Scaling(1 / rest)  # it reads the same norm


def _of_attention(config: ModelConfig) -> Iterator[tuple[str, _Scaling]]:
    for depth, (mixer, _) in enumerate(config.layers):
        if mixer and isinstance(keys := mixer.config, AttentionConfig):
            for name, scaling in _of_queries(keys, keys.softmax_scale / keys.plain_softmax_scale):
                yield f"blocks.{depth}.{keys.module_name}.{name}", scaling


def _of_queries(config: AttentionConfig, factor: float) -> Iterator[tuple[str, _Scaling]]:
    """Rotation is linear, so a factor passes through it. A norm would undo one, so it goes into that norm's gain."""
    if isinstance(config, LatentAttentionConfig):
        yield "q_up.weight", _Scaling(factor)
    elif config.use_qk_layernorm:  # the keys pass through it too
        yield from _of_norm("qk_norm.both", config, math.sqrt(factor))
    elif config.qk_norm != "none":
        yield from _of_norm("qk_norm.q", config, factor)
    else:
        yield from ((f"qkv.{name}", _Scaling(factor, config.heads * config.head_width)) for name in ("weight", "bias"))


def _of_norm(name: str, config: SharedKeys, factor: float) -> Iterator[tuple[str, _Scaling]]:
    if config.norm != "non_parametric_layernorm":
        yield f"{name}.weight", _Scaling(factor, offset=float(config.zero_centered_norm))
        yield f"{name}.bias", _Scaling(factor)

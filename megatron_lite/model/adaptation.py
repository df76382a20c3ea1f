"""Choose what is trained: freeze a model, and give it adapters."""

from collections.abc import Iterator

from torch import nn

from megatron_lite.config.adaptation import AdaptationConfig, LoraConfig
from megatron_lite.model.attention import Attention
from megatron_lite.model.latent_attention import LatentAttention
from megatron_lite.model.linear import Linear
from megatron_lite.model.lora import attach_adapters
from megatron_lite.model.mamba import MambaMixer
from megatron_lite.model.mamba2 import Mamba2Mixer
from megatron_lite.model.mlp import MLP
from megatron_lite.model.stack import LanguageModel
from megatron_lite.model.vocabulary import Head
from megatron_lite.notices import notice

EMBEDDINGS = ("embedding.weight", "head.weight")


def adapt(model: LanguageModel, config: AdaptationConfig) -> LanguageModel:
    """Changes a model that has no storage yet."""
    if config.freezes:
        for name, weight in model.weights.items():
            weight.requires_grad = name in EMBEDDINGS and config.trains_embeddings
    if config.lora is not None:
        for layer in model.layers:
            attach_adapters(layer, list(_targets_in(layer, config.lora)), config.lora)
        added = {name: weight for name, weight in model.named_parameters() if ".lora." in name}
        model.weights |= added
        model.specs |= {name: vars(weight)["spec"] for name, weight in added.items()}
        for mixer in model.modules():
            if isinstance(mixer, MambaMixer) and mixer.inner is not None and "mamba" in config.lora.targets:
                notice(
                    "mamba_inner cannot take adapters, so Mamba's fused convolution and scan run one after the other"
                )
                mixer.inner = None
    return model


def trained_count(model: LanguageModel) -> int:
    return sum(model.specs[name].sharding.numel for name, weight in model.weights.items() if weight.requires_grad)


def frozen_flops(whole: LanguageModel) -> float:
    """Per token, what the backward pass saves by forming no gradient of the frozen matrices."""
    frozen = [each for each in whole.modules() if isinstance(each, Linear | Head) and not each.weight.requires_grad]
    return sum(each.flops_per_token if isinstance(each, Linear) else each.flops_per_token(1) for each in frozen)


def _targets_in(layer: nn.Module, config: LoraConfig) -> Iterator[tuple[str, int | None]]:
    for path, module in layer.named_modules():
        for targets, child, part in _candidates(module):
            if not set(targets.split()).isdisjoint(config.targets):
                yield ".".join(filter(None, [path, child])), part


def _candidates(module: nn.Module) -> list[tuple[str, str, int | None]]:
    """The targets that ask for each adapter, the child that gets it, and the part of that if it is fused."""
    match module:
        case Attention():
            return [("query", "qkv", 0), ("key", "qkv", 1), ("value", "qkv", 2), ("projection", "out", None)]
        case LatentAttention():  # keys and values come from the same two matrices
            children = {"q_down": "query", "q_up": "query", "kv_down": "key value", "kv_up": "key value"}
            children["out"] = "projection"
            return [(targets, child, None) for child, targets in children.items() if getattr(module, child)]
        case MLP():
            return [*(("mlp", "up", part) for part in range(len(module.up.local_parts))), ("mlp", "down", None)]
        case MambaMixer() | Mamba2Mixer():
            return [("mamba", name, None) for name, child in module.named_children() if isinstance(child, Linear)]
        case Head():
            return [("head", "", None)]
    return []

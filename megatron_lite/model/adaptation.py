"""Choose what is trained: freeze a model, and give it adapters."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from megatron_lite.config.adaptation import AdaptationConfig, LoraConfig
from megatron_lite.model.future_heads import MTP_PREFIX
from megatron_lite.model.layer import DecoderLayer
from megatron_lite.model.lora import attach_adapters
from megatron_lite.model.stack import SCORE_WEIGHT, LanguageModel
from megatron_lite.model.vocabulary import Head
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice

EMBEDDINGS = ("embedding.weight", "head.weight")


def adapt(model: LanguageModel, config: AdaptationConfig) -> LanguageModel:
    """Changes a model that has no storage yet."""
    if config.freezes:
        for name, weight in model.weights.items():
            is_extra_head = name == SCORE_WEIGHT or name.startswith(MTP_PREFIX)
            weight.requires_grad = is_extra_head or (name in EMBEDDINGS and config.trains_embeddings)
        if updated := [name for name, spec in model.specs.items() if spec.update is not None]:
            notice(f"the buffers of frozen layers are not updated, such as {updated[0].split('.', 2)[-1]}")
        model.specs = {name: replace(spec, update=None) for name, spec in model.specs.items()}
    if config.lora is not None:
        for layer in model.layers:
            attach_adapters(layer, list(_targets_in(layer, config.lora)), config.lora)
        added = {name: weight for name, weight in model.named_parameters() if ".lora." in name}
        model.weights |= added
        model.specs |= {name: vars(weight)["spec"] for name, weight in added.items()}
    return model


def trained_count(model: LanguageModel) -> int:
    return sum(model.specs[name].sharding.numel for name, weight in model.weights.items() if weight.requires_grad)


def frozen_flops(whole: LanguageModel) -> float:
    """Per token, what the backward pass saves by forming no gradient of the frozen matrices."""
    matrices: list[Any] = [each for each in whole.modules() if hasattr(each, "matmul_flops")]
    return sum(each.matmul_flops for each in matrices if not each.weight.requires_grad)


def _targets_in(layer: nn.Module, config: LoraConfig) -> Iterator[tuple[str, int | None]]:
    """The path in the layer of each matrix that gets an adapter, and which part of it."""
    if isinstance(layer, Head) and "head" in config.targets:
        yield "", None
    for spec, module in layer.sublayers() if isinstance(layer, DecoderLayer) else ():
        wanted = set(config.targets).intersection(spec.lora_targets)
        sites = [site for site in module.adapter_sites() if wanted.intersection(site.targets or wanted)]
        if wanted and not sites:
            raise ConfigError(
                f"lora.targets names '{spec.name}', which has no matrix that can take an adapter. "
                "Build it from megatron_lite.ColumnLinear and RowLinear, or remove that target"
            )
        fused = module.fused_linears()
        if key := next(filter(None, (fused.get(module.get_submodule(site.path)) for site in sites)), None):
            notice(f"the one kernel of {key} cannot take adapters, so its parts run one after the other")
            module.unfuse()
        yield from ((f"{spec.config.module_name}.{site.path}", site.part) for site in sites)

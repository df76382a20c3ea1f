"""What such a folder's `config.json` holds. Format 1."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.precision import KernelConfig
from megatron_lite.config.section import Section
from megatron_lite.interop.remote_code.source import Code

FORMAT = 1
MODEL_TYPE, CODE_FILE = "megatron_lite", "modeling_megatron_lite.py"
CONFIG_CLASS, MODEL_CLASS = "MegatronLiteConfig", "MegatronLiteForCausalLM"
CLASSIFIER_CLASS = "MegatronLiteForSequenceClassification"
PREFIX = "model."
"""A tensor's name is this and its name in a checkpoint."""


def their_keys(config: ModelConfig, code: Code) -> dict[str, Any]:
    module = CODE_FILE.removesuffix(".py")
    in_use = {*ModelConfig.model_fields, *(key for each in config.sublayers for key in type(each.config).model_fields)}
    classes = {"AutoConfig": CONFIG_CLASS, "AutoModelForCausalLM": MODEL_CLASS}
    classes |= {"AutoModelForSequenceClassification": CLASSIFIER_CLASS} if config.score_head_size else {}
    keys = {
        "model_type": MODEL_TYPE,
        "format_version": FORMAT,
        "architectures": [CLASSIFIER_CLASS if config.score_head_size else MODEL_CLASS],
        "auto_map": {auto: f"{module}.{name}" for auto, name in classes.items()},
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "max_position_embeddings": config.max_position_embeddings,
        "tie_word_embeddings": not config.no_weight_tying,
        "megatron_lite_keys": config.model_dump(mode="json", include=in_use - {"reinitialize"}),
        "resolved": _resolved(config, code.attributes),
    }
    return keys | {"checksum": checksum(keys, code.text)}


def checksum(keys: Mapping[str, Any], code: str) -> str:
    """It shows that `megatron_lite_keys`, which `import` reads, still describe the model that the code builds."""
    parts = [keys.get("megatron_lite_keys"), keys.get("resolved"), code]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _resolved(config: ModelConfig, names: set[str]) -> dict[str, Any]:
    """What the folder's code reads of each config section, so that it needs none of their classes."""
    kinds = config.layer_kinds
    of_layers = type(config).model_fields.keys() - ModelConfig.model_fields.keys()
    return {
        "model": _values(config, names - of_layers),
        "layers": [kinds.index(layer) for layer in config.layers],
        "layer_kinds": [
            {
                side: half and {"name": half.name, "config": _values(half.config, names)}
                for side, half in (("mixer", kind.mixer), ("ffn", kind.ffn))
            }
            for kind in kinds
        ],
        "layout": _values(LayoutConfig(), names),
        "kernels": _values(KernelConfig(), names),
    }


def _values(section: Section, names: set[str]) -> dict[str, Any]:
    """Its keys, properties and class attributes of those names, as far as they are data."""
    values = {}
    for name in sorted(names & {*dir(section)} - {*dir(Section)}):
        with suppress(AssertionError):  # a property that does not apply to this model
            if isinstance(value := getattr(section, name), Section):
                values[name] = _values(value, names)
            elif _is_data(value):
                values[name] = value
    return values


def _is_data(value: Any) -> bool:
    return all(map(_is_data, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | str | None)

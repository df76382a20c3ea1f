"""Keys that follow from others, and keys that only repeat another. Anything malformed is left for its own check."""

from typing import Any

from megatron_lite.config.optimizers import declares_key
from megatron_lite.config.reader import Setting
from megatron_lite.utils.errors import ConfigError

_AS_ALWAYS = {"adam_w_mode": True, "bias_correction": True, "amsgrad": False, "nesterov": False, "maximize": False}
_IMPLEMENTATION = ("torch_adam", "fused", "foreach")


def with_implied_keys(given: dict[str, Setting]) -> dict[str, Setting]:
    settings = dict(given)
    _complete_layers(settings)
    _complete_heads(settings)
    _merge_budgets(settings)
    _tidy_optimizer(settings)
    return settings


def _value(settings: dict[str, Setting], key: str) -> Any:
    return settings[key].value if key in settings else None


def _counts(settings: dict[str, Setting], *keys: str) -> list[int] | None:
    values = [_value(settings, key) for key in keys]
    are_counts = all(type(value) in (int, float) and value >= 1 and value % 1 == 0 for value in values)
    return [int(value) for value in values] if are_counts else None


def _complete_layers(settings: dict[str, Setting]) -> None:
    """`mamba` is every layer, one `[pattern, repeats]` pair needs no list around it, and the list gives the depth."""
    match mixers := _value(settings, "attention_config"):
        case str() if mixers != "None":
            mixers = [[[mixers], "all"]]
        case [list(), int() | "all"]:
            mixers = [mixers]
        case list():
            pass
        case _:
            return
    origin = settings["attention_config"].origin
    settings["attention_config"] = Setting(mixers, origin)
    layers = 0
    for entry in mixers:
        match entry:
            case [list(pattern), int(repeats)]:
                layers += len(pattern) * repeats
            case list():
                return
            case _:
                layers += 1
    if layers and _value(settings, "num_layers") is None:
        settings["num_layers"] = Setting(layers, f"implied by {origin}")


def _complete_heads(settings: dict[str, Setting]) -> None:
    sizes = _counts(settings, "hidden_size", "head_size")
    if sizes and sizes[0] % sizes[1] == 0 and _value(settings, "num_attention_heads") is None:
        settings["num_attention_heads"] = Setting(sizes[0] // sizes[1], f"implied by {settings['head_size'].origin}")


def _merge_budgets(settings: dict[str, Setting]) -> None:
    if _value(settings, "batch_size_schedule") or _value(settings, "curriculum_learning"):
        return
    if sizes := _counts(settings, "train_iters", "train_tokens", "train_batch_size", "seq_length"):
        steps, tokens, samples, length = sizes
        if tokens // (samples * length) == steps:
            del settings["train_tokens"]


def _tidy_optimizer(settings: dict[str, Setting]) -> None:
    """DeepSpeed's configs keep the weight decay among the optimizer's parameters, and spell out its defaults."""
    optimizer = _value(settings, "optimizer")
    if not isinstance(optimizer, dict) or not isinstance(optimizer.get("params"), dict):
        return
    origin = settings["optimizer"].origin
    params = {
        name: value
        for name, value in optimizer["params"].items()
        if declares_key(optimizer.get("type"), name)
        or not (name in _IMPLEMENTATION or (name in _AS_ALWAYS and value is _AS_ALWAYS[name]))
    }
    if (decay := params.pop("weight_decay", None)) is not None:
        if _value(settings, "weight_decay") is None:
            settings["weight_decay"] = Setting(decay, origin)
        elif settings["weight_decay"].value != decay:
            raise ConfigError(
                f"weight_decay ({settings['weight_decay'].origin}) and optimizer.params.weight_decay ({origin}) "
                "differ. Keep the one at the top level."
            )
    settings["optimizer"] = Setting(optimizer | {"params": params}, origin)

"""Bring a config to today's spelling: keys that GPT-NeoX has renamed, and keys that it takes in two places."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from megatron_lite.config.deepspeed_args import MONITORS, OWN_KEYS
from megatron_lite.config.layers.registry import MIXER_TYPES, types_that_read
from megatron_lite.config.layers.shared import GATED_ACTIVATIONS, round_up
from megatron_lite.config.neox_keys import HINTS, UNSUPPORTED
from megatron_lite.config.reader import Setting
from megatron_lite.config.section import KeyProblem
from megatron_lite.utils.notices import notice

RENAMED = {
    "label_data_paths": "train_label_data_paths",
    "save_interval": "checkpoint_factor",
    "slurm_comment": "comment",
}
OLDER = {
    **{old: f"`{new}`" for old, new in RENAMED.items()},
    "attention_type": "`num_kv_heads`",
    "decay_lr_to": "`min_lr`, as that fraction of the peak rate",
    "mlp_type": "With `llama`: the gated form of `activation`, `use_bias_in_mlp: false`, and as `ffn_hidden_size` "
    "`intermediate_size`, or else 8/3 of `hidden_size` rounded up to a multiple of 256. With `finetune`, also "
    "`warmup_from_zero`",
    "zero_optimization.cpu_offload_param": "`zero_optimization.offload_param`",
    "zero_optimization.cpu_offload_params": "`zero_optimization.offload_param`",
    "zero_optimization.cpu_offload_use_pin_memory": "`pin_memory` of both offloads",
}
"""Each with what it is read as."""

DEEPSPEED_KEYS = ("comms_logger", "communication_data_type", *MONITORS)
"""GPT-NeoX hands these to DeepSpeed, so they are read as entries of `deepspeed_extra_args`."""

_EXTRA = "deepspeed_extra_args"
_GATED_FORMS = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "relu": "reglu"}

Settings = dict[str, Setting]


def in_current_spelling(given: Mapping[str, Setting]) -> Settings:
    """Values of the wrong type are left for the sections to refuse."""
    settings = dict(given)
    _sort_deepspeed_keys(settings)
    _take_out_of_blocks(settings)
    for old, new in RENAMED.items():
        if setting := _take(settings, old):
            _put(settings, new, setting, old)
            notice(f"{old} ({setting.origin}) is an older key, and is read as {new}")
    _read_mlp_type(settings)
    _read_attention_type(settings)
    _read_decay_lr_to(settings)
    _read_cpu_offload(settings)
    return settings


def _value(settings: Settings, key: str) -> Any:
    return settings[key].value if key in settings else None


def _number(value: Any) -> float | None:
    with suppress(ValidationError):
        return TypeAdapter(float, config={"allow_inf_nan": False}).validate_python(value)
    return None


def _take(settings: Settings, key: str) -> Setting | None:
    setting = settings.pop(key, None)
    return None if setting is None or setting.value in (None, "None") else setting


def _put(settings: Settings, key: str, setting: Setting, source: str) -> None:
    """As between two files, the values must agree, unless one of them is an override."""
    earlier = settings.get(key)
    if earlier is not None and earlier.value is not None:
        overrides = [each for each in (earlier, setting) if each.origin.startswith(("--set", "--grid"))]
        if len(overrides) != 1 and earlier.value != setting.value:
            raise KeyProblem(f"both set {key}, to different values; keep the one that you mean", source, key)
        setting = overrides[0] if overrides else earlier
    settings[key] = setting


def _sort_deepspeed_keys(settings: Settings) -> None:
    extra, origin = settings.get(_EXTRA, Setting(None, ""))
    if not isinstance(extra, dict | None):
        return
    extra = dict(extra or {})
    for theirs, ours in OWN_KEYS.items():
        if (value := extra.pop(theirs, None)) is not None:
            own = _value(settings, ours)
            if isinstance(own, dict) and isinstance(value, dict) and value | own == own | value:  # they do not clash
                settings[ours] = settings[ours]._replace(value=own | value)
            else:
                _put(settings, ours, Setting(value, origin), f"{_EXTRA}.{theirs}")
    for key in DEEPSPEED_KEYS:
        if setting := _take(settings, key):
            if extra.setdefault(key, setting.value) != setting.value:
                raise KeyProblem(f"both set {key}, to different values; keep the one that you mean", key, _EXTRA)
            origin = f"{origin} and {setting.origin}" if origin else setting.origin
    if origin:
        settings[_EXTRA] = Setting(extra, origin)


def _take_out_of_blocks(settings: Settings) -> None:
    """A block's hints, unsupported keys and older keys become dotted keys, which are judged like top-level ones."""

    def without_them(block: dict[Any, Any], path: str, origin: str) -> dict[Any, Any]:
        kept = {}
        for key, value in block.items():
            if (name := f"{path}.{key}") in HINTS or name in UNSUPPORTED or name in OLDER:
                settings[name] = Setting(value, origin)
            else:
                kept[key] = without_them(value, name, origin) if isinstance(value, dict) else value
        return kept

    for key in ("zero_optimization", "fp16", "bf16"):
        if isinstance(_value(settings, key), dict):
            block, origin = settings[key]
            settings[key] = Setting(without_them(block, key, origin), origin)


def _read_mlp_type(settings: Settings) -> None:
    if (setting := _take(settings, "mlp_type")) is None or str(setting.value).lower() == "regular":
        return
    if str(setting.value).lower() != "llama":
        raise KeyProblem("should be 'regular' or 'llama'", "mlp_type")
    activation = str(_value(settings, "activation") or "gelu").lower()
    if activation not in (*_GATED_FORMS, *GATED_ACTIVATIONS):
        raise KeyProblem(f"no gated MLP here has {activation}; any other gives another model", "mlp_type", "activation")
    keys: dict[str, Any] = {"activation": _GATED_FORMS.get(activation, activation), "use_bias_in_mlp": False}

    multiple, hidden = _take(settings, "mlp_multiple_of"), _number(_value(settings, "hidden_size"))
    width = _value(settings, "ffn_hidden_size") or _value(settings, "intermediate_size")
    if width is None and hidden:
        width = round_up(int(8 * hidden / 3), max(1, int(_number(multiple and multiple.value) or 256)))
    mixers = str(_value(settings, "attention_config")).lower()
    if not any(name in mixers for name in types_that_read("intermediate_size") if name in MIXER_TYPES):
        settings.pop("intermediate_size", None)
    keys |= {} if width is None else {"ffn_hidden_size": width}
    if _value(settings, "finetune") is True and _value(settings, "warmup_from_zero") is None:
        keys["warmup_from_zero"] = True  # from given weights, a run can follow that release step by step
    settings |= {key: Setting(value, f"mlp_type in {setting.origin}") for key, value in keys.items()}
    meaning = ", ".join(f"{key}: {str(value).lower()}" for key, value in keys.items())
    notice(f"mlp_type: llama ({setting.origin}) is an older key, and is read as {meaning}")


def _read_attention_type(settings: Settings) -> None:
    if (setting := _take(settings, "attention_type")) is None:
        return
    sources = {"multihead": "num_attention_heads", "groupedquery": "num_kv_heads"}
    kind = str(setting.value).lower()
    if kind not in (*sources, "multiquery"):
        raise KeyProblem("should be 'multihead', 'multiquery' or 'groupedquery'", "attention_type")
    if (heads := 1 if kind == "multiquery" else _value(settings, sources[kind])) is None:
        raise KeyProblem(f"{kind} needs {sources[kind]}; set it", "attention_type")
    _put(settings, "num_kv_heads", setting._replace(value=heads), "attention_type")
    notice(f"attention_type ({setting.origin}) is an older key, and is read as num_kv_heads: {heads}")


def _read_decay_lr_to(settings: Settings) -> None:
    if (setting := _take(settings, "decay_lr_to")) is None:
        return
    peak = _value(settings, "optimizer")
    for key in ("params", "lr"):
        peak = peak.get(key) if isinstance(peak, dict) else None
    fraction, peak = _number(setting.value), _number(peak)
    if fraction is None or peak is None:
        raise KeyProblem("it is a fraction of optimizer.params.lr; give both as numbers", "decay_lr_to")
    floor = float(f"{fraction * peak:.12g}")
    _put(settings, "min_lr", setting._replace(value=floor), "decay_lr_to")
    notice(f"decay_lr_to ({setting.origin}) is an older key, and is read as min_lr: {settings['min_lr'].value}")


def _read_cpu_offload(settings: Settings) -> None:
    singular, plural, pinned = (
        _take(settings, f"zero_optimization.cpu_offload_{name}") for name in ("param", "params", "use_pin_memory")
    )
    if not isinstance(_value(settings, "zero_optimization"), dict):
        return
    zero, origin = settings["zero_optimization"]
    if (setting := singular or plural) and setting.value:
        zero = {"offload_param": {"device": "cpu"}} | zero
        notice(f"zero_optimization ({origin}): cpu_offload_param is an older key, and is read as offload_param")
    if pinned and pinned.value:
        blocks = {key: zero.get(key) or {} for key in ("offload_optimizer", "offload_param")}
        zero = zero | {key: {"pin_memory": True} | each for key, each in blocks.items() if isinstance(each, dict)}
        notice(f"zero_optimization ({origin}): cpu_offload_use_pin_memory is an older key, and is read as pin_memory")
    settings["zero_optimization"] = Setting(zero, origin)

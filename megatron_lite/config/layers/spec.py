"""One decoder layer as data: its mixer and its FFN, each with its own keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import ValidationError

from megatron_lite.config import messages
from megatron_lite.config.conditions import OnlyIf, unmet_condition
from megatron_lite.config.layers.patterns import Entry, keys_of, name_of
from megatron_lite.config.layers.registry import FFN_TYPES, MIXER_TYPES, NONE, types_that_read
from megatron_lite.config.layers.sublayer import FFNConfig, MixerConfig, SublayerConfig
from megatron_lite.config.section import KeyProblem

Config = TypeVar("Config", bound=SublayerConfig, covariant=True)

_OF_THE_WHOLE_MODEL = ("num_layers", "hidden_size", "use_mup", "mup_base_hidden_size")


@dataclass(frozen=True)
class SublayerSpec(Generic[Config]):
    name: str
    config: Config
    list_key: str
    own_keys: frozenset[str]
    """The keys that this layer's own entry in `list_key` sets."""

    @property
    def lora_targets(self) -> tuple[str, ...]:
        return () if self.config.is_whole_layer else self.config.lora_targets or (self.name,)

    @property
    def expert_count(self) -> int:
        """The routed experts that its type declares, which expert parallelism divides among ranks."""
        return getattr(self.config, "routed_experts", 0)

    @property
    def is_causal_in_training(self) -> bool:
        """False if its type declares that, in training alone, later tokens steer a choice for earlier ones."""
        return not getattr(self.config, "looks_ahead", False)

    def declares(self, key: str) -> bool:
        return self.config.is_whole_layer or key in type(self.config).model_fields

    def unmet_condition(self, key: str) -> OnlyIf | None:
        return None if self.config.is_whole_layer else unmet_condition(self.config, key)


class LayerSpec(NamedTuple):
    mixer: SublayerSpec[MixerConfig] | None
    ffn: SublayerSpec[FFNConfig] | None

    @property
    def sublayers(self) -> list[SublayerSpec[SublayerConfig]]:
        return [each for each in (self.mixer, self.ffn) if each is not None]

    @property
    def name(self) -> str:
        """For display. It leaves out the FFN that the mixer has by default."""
        if self.mixer is None:
            return self.sublayers[0].name
        ffn = NONE if self.ffn is None else self.ffn.name
        return self.mixer.name if ffn == self.mixer.config.default_ffn else f"{self.mixer.name}/{ffn}"


def layer_spec(depth: int, mixer: Entry, ffn: Entry | None, top_level: Mapping[str, Any]) -> LayerSpec:
    mixer_spec = _sublayer_spec(depth, mixer, "attention_config", MIXER_TYPES, top_level)
    if ffn is None:
        ffn = (mixer_spec.config if mixer_spec else MixerConfig).default_ffn
        if top_level.get("moe_num_experts", 1) > 1 and depth % top_level.get("moe_expert_interval", 1) == 0:
            ffn = getattr(FFN_TYPES.get(ffn), "with_experts", ffn)
    layer = LayerSpec(mixer_spec, _sublayer_spec(depth, ffn, "ffn_config", FFN_TYPES, top_level))
    if not layer.sublayers:
        raise KeyProblem(f"layer {depth} has neither a mixer nor an FFN; give it one", "attention_config", "ffn_config")
    if mixer_spec and mixer_spec.config.is_whole_layer and layer.ffn:
        raise KeyProblem(
            f"'{mixer_spec.name}' is a whole layer, so the FFN of layer {depth} must be none", "ffn_config"
        )
    return layer


def _sublayer_spec(
    depth: int, entry: Entry, list_key: str, types: Mapping[str, type[Config]], top_level: Mapping[str, Any]
) -> SublayerSpec[Config] | None:
    name, own = name_of(entry), keys_of(entry)
    where = f"in layer {depth} ({name})"
    if own and (name == NONE or types[name].is_whole_layer):
        raise KeyProblem(f"{where}, {next(iter(own))} cannot be set: that type has no keys of its own", list_key)
    if name == NONE:
        return None
    if whole := [key for key in _OF_THE_WHOLE_MODEL if key in own]:
        raise KeyProblem(f"{where}, {whole[0]} cannot differ from the other layers'; set it at the top level", list_key)
    config = types[name]
    for key in own:
        if key not in config.model_fields and (owners := types_that_read(key)):
            raise KeyProblem(f"{where}, {key} cannot be set: it is a key of {' and '.join(owners)}", list_key)
    keys = {key: top_level[key] for key in config.model_fields if key in top_level} | own
    try:
        checked = config(**{key: value for key, value in keys.items() if value is not None})
    except ValidationError as failure:
        error = failure.errors()[0]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, KeyProblem) and not own:
            raise cause from None
        raise KeyProblem(f"{where}, {messages.invalid_value(error, config, {})}", list_key) from None
    return SublayerSpec(name, checked, list_key, frozenset(own))

"""Add a user's mixer or FFN type to the registry, unless its name or its keys clash with others."""

from megatron_lite.config.args import known_keys
from megatron_lite.config.layers.registry import FFN_TYPES, MIXER_TYPES, NONE, fields_of, sublayer_types
from megatron_lite.config.layers.sublayer import FFNConfig, MixerConfig, SublayerConfig


def add_type(name: str, config: type[SublayerConfig]) -> None:
    if name in (NONE, *MIXER_TYPES, *FFN_TYPES) or name != name.lower():
        raise ValueError(f"a layer type needs a new, lower-case name, which '{name}' is not")
    declared, taken = fields_of(each for _, each in sublayer_types()), known_keys()
    for key, field in config.model_fields.items():
        other = declared.get(key)
        # A checkpoint stores one top-level value for each key, so two defaults could not be told apart.
        if key in taken and (other is None or (other.annotation, other.default) != (field.annotation, field.default)):
            raise ValueError(f"'{name}' declares the key {key}, which has another meaning already. Try {name}_{key}")
    if issubclass(config, MixerConfig):
        MIXER_TYPES[name] = config
    elif issubclass(config, FFNConfig):
        FFN_TYPES[name] = config

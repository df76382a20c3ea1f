"""Add a plugin's config keys, unless they clash with others."""

from megatron_lite.config.args import PLUGIN_SECTIONS, SELECTORS, known_keys, section_name, setting_keys
from megatron_lite.config.layers.registry import BUILT_IN, FFN_TYPES, MIXER_TYPES, NONE, fields_of, sublayer_types
from megatron_lite.config.layers.sublayer import MixerConfig, SublayerConfig
from megatron_lite.config.section import Section
from megatron_lite.plugins.registry import register, require_subclass


def register_config(section: type[Section], only_for: tuple[str, str] | None = None) -> None:
    """Make the fields of `section` config keys. `config.section(TheClass)` then gives their checked values.

    `only_for` is a key and a value, such as `("train_impl", "mine")`. In other runs the keys are reported as inert.
    """
    require_subclass(section, Section, "register_config", "ConfigSection")
    if only_for is not None and only_for[0] not in setting_keys():
        raise ValueError(f"only_for must be a config key and its value, not {only_for!r}")
    SELECTORS.setdefault(section, []).append(only_for)
    if section in PLUGIN_SECTIONS.values():
        return
    if taken := sorted(section.model_fields.keys() & known_keys()):
        raise ValueError(f"{section.__name__} declares the key {taken[0]}, which exists already. Give it a prefix")
    register("config section", section_name(section), section, PLUGIN_SECTIONS, section.model_fields)


def add_layer_type(name: str, config: type[SublayerConfig]) -> None:
    declared, taken = fields_of(each for _, each in sublayer_types()), known_keys()
    for key, field in config.model_fields.items():
        other = declared.get(key)
        # A checkpoint stores one top-level value for each key, so two defaults could not be told apart.
        if key in taken and (other is None or (other.annotation, other.default) != (field.annotation, field.default)):
            raise ValueError(f"'{name}' declares the key {key}, which has another meaning already. Try {name}_{key}")
    kind, table = ("mixer", MIXER_TYPES) if issubclass(config, MixerConfig) else ("FFN", FFN_TYPES)
    built_in = fields_of(each for other, each in sublayer_types() if other in BUILT_IN)
    own_keys = [key for key in config.model_fields if key not in built_in]
    register(kind, name, config, table, own_keys, reserved=(NONE, *MIXER_TYPES, *FFN_TYPES))  # type: ignore[misc]

"""Other projects describe all layers with one set of settings. This reads ours in that way."""

from megatron_lite.config.conditions import KeyView
from megatron_lite.config.layers.attention import AttentionConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.utils.errors import ConfigError


class Inexpressible(ConfigError):
    """A setting that the other format cannot express."""

    def __init__(self, key: str, value: object, possible: object) -> None:
        super().__init__(f"{key} is {value!r}, where only {possible} can be converted")


def attention_of(config: ModelConfig) -> AttentionConfig | None:
    """The keys of the first attention layer."""
    return next((each.config for each in config.mixers if isinstance(each.config, AttentionConfig)), None)


def uniform_keys(config: ModelConfig) -> KeyView:
    """The keys of a model whose layers are all alike."""
    for key, values in config.function().items():
        if isinstance(values, list) and values.count(values[0]) < len(values):
            raise Inexpressible(key, list({repr(each): each for each in values}.values()), "one value for all layers")
    layer = config.layers[0]
    ffn = layer.ffn.name if layer.ffn else "none"
    if layer.mixer is None or ffn != layer.mixer.config.default_ffn:
        raise Inexpressible("ffn_config", ffn, "an MLP after attention, and none after Mamba,")
    if (placement := layer.mixer.config.norm_placement) != "before":
        raise Inexpressible("norm_placement", placement, "'before'")
    return KeyView(*(each.config for each in layer.sublayers), config.with_keys(gpt_j_tied=config.shares_norm))

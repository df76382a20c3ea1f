"""The model: one list of layers, built from `attention_config` and `ffn_config`."""

from megatron_lite.model.build import Build
from megatron_lite.model.context import Context, DecodingCache, StaticCache
from megatron_lite.model.registry import register_block_type, register_ffn, register_mixer
from megatron_lite.model.stack import LanguageModel

__all__ = [
    "Build",
    "Context",
    "DecodingCache",
    "LanguageModel",
    "StaticCache",
    "register_block_type",
    "register_ffn",
    "register_mixer",
]

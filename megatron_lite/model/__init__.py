"""The model: one list of layers, built from `attention_config`."""

from megatron_lite.model.build import Build
from megatron_lite.model.context import Context, DecodingCache, Objective, StaticCache
from megatron_lite.model.registry import BLOCK_TYPES, register_block_type
from megatron_lite.model.stack import LanguageModel

__all__ = [
    "BLOCK_TYPES",
    "Build",
    "Context",
    "DecodingCache",
    "LanguageModel",
    "Objective",
    "StaticCache",
    "register_block_type",
]

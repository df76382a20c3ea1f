"""Config-driven LLM pretraining. The names in `__all__` are the Python API; all else may change.

They are imported when first used, so that importing the package does not load torch.
"""

TYPE_CHECKING = False  # not typing's: every command begins here, and cannot yet handle a Ctrl-C during an import
if TYPE_CHECKING:
    from typing import Any

    from megatron_lite.api import build_model, load_model, load_tokenizer, train
    from megatron_lite.config import load_config
    from megatron_lite.config.layers.sublayer import FFNConfig, MixerConfig
    from megatron_lite.model import DecodingCache, register_block_type
    from megatron_lite.model.registry import register_ffn, register_mixer
    from megatron_lite.model.sublayer import Sublayer
    from megatron_lite.utils.errors import TrainingError, UserError

__version__ = "0.1.0"

__all__ = [
    "DecodingCache",
    "FFNConfig",
    "MixerConfig",
    "Sublayer",
    "TrainingError",
    "UserError",
    "build_model",
    "load_config",
    "load_model",
    "load_tokenizer",
    "register_block_type",
    "register_ffn",
    "register_mixer",
    "train",
]

_HOMES = {
    "DecodingCache": "model",
    "TrainingError": "utils.errors",
    "UserError": "utils.errors",
    "load_config": "config",
    "register_block_type": "model",
    "register_ffn": "model.registry",
    "register_mixer": "model.registry",
    "FFNConfig": "config.layers.sublayer",
    "MixerConfig": "config.layers.sublayer",
    "Sublayer": "model.sublayer",
}


def __getattr__(name: str) -> "Any":
    import importlib

    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

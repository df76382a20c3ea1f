"""Config-driven LLM pretraining. The names in `__all__` are the Python API; all else may change.

They are imported when first used, so that importing the package does not load torch.
"""

TYPE_CHECKING = False  # not typing's: every command begins here, and cannot yet handle a Ctrl-C during an import
if TYPE_CHECKING:
    from typing import Any

    from megatron_lite.api import build_model, load_model, load_tokenizer, train
    from megatron_lite.config import load_config
    from megatron_lite.errors import TrainingError, UserError
    from megatron_lite.model import DecodingCache, register_block_type

__version__ = "0.1.0"

__all__ = [
    "DecodingCache",
    "TrainingError",
    "UserError",
    "build_model",
    "load_config",
    "load_model",
    "load_tokenizer",
    "register_block_type",
    "train",
]

_HOMES = {
    "DecodingCache": "model",
    "TrainingError": "errors",
    "UserError": "errors",
    "load_config": "config",
    "register_block_type": "model",
}


def __getattr__(name: str) -> "Any":
    import importlib

    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

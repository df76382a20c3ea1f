"""The config: YAML files in, a checked `NeoXArgs` out. Nothing here imports torch."""

from megatron_lite.config.args import NeoXArgs
from megatron_lite.config.loading import load_config

__all__ = ["NeoXArgs", "load_config"]

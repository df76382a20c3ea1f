"""The keys of the mixer `gated_deltanet`."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from megatron_lite.config.layers.shared import SAME_FUNCTION, AboveZero
from megatron_lite.config.layers.sublayer import MixerConfig
from megatron_lite.config.section import KeyProblem, Positive


class GatedDeltaNetConfig(MixerConfig):
    deltanet_key_heads: Annotated[Positive | None, SAME_FUNCTION] = None
    """Heads of queries and keys. By default as many as cover `hidden_size`."""

    deltanet_value_heads: Annotated[Positive | None, SAME_FUNCTION] = None
    """Heads of values, each with a state of its own: a multiple of the key heads, and by default as many."""

    deltanet_key_head_size: Positive = 64
    """Channels of a query or key head."""

    deltanet_value_head_size: Annotated[Positive | None, SAME_FUNCTION] = None
    """Channels of a value head. By default those of a key head."""

    deltanet_conv_width: Positive = 4
    """The width of the causal convolution on queries, keys and values."""

    deltanet_negative_eigenvalues: bool = False
    """Let the write strength β range up to 2 in place of 1, so a token can reflect the state, as in OLMo Hybrid."""

    deltanet_norm_epsilon: AboveZero = 1e-6
    """Added to the mean square in the gated norm of each head's output."""

    masks_documents = is_recurrent = supports_cuda_graphs = supports_context_parallel = True

    @property
    def key_heads(self) -> int:
        return self.deltanet_key_heads or -(-self.hidden_size // self.deltanet_key_head_size)

    @property
    def value_heads(self) -> int:
        return self.deltanet_value_heads or self.key_heads

    @property
    def value_head_size(self) -> int:
        return self.deltanet_value_head_size or self.deltanet_key_head_size

    @property
    def width_keys(self) -> tuple[str, ...]:
        return ("deltanet_key_heads", "deltanet_value_heads")

    def function(self) -> dict[str, Any]:
        return super().function() | {
            "deltanet_key_heads": self.key_heads,
            "deltanet_value_heads": self.value_heads,
            "deltanet_value_head_size": self.value_head_size,
        }

    def context_parallel_sizes(self) -> dict[str, int]:
        return {"deltanet_value_heads": self.value_heads}

    def tensor_parallel_sizes(self) -> dict[str, int]:
        return {"deltanet_key_heads": self.key_heads}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.value_heads % self.key_heads:
            raise KeyProblem(
                f"each of the {self.key_heads} key heads serves equally many value heads, so give a multiple of that",
                "deltanet_value_heads",
                "deltanet_key_heads",
            )
        return self

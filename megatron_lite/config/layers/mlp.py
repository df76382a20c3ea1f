"""The keys of the FFN `mlp`, most of which also describe an expert."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.layers.shared import GATED_ACTIVATIONS, SAME_FUNCTION, round_up
from megatron_lite.config.layers.sublayer import FFNConfig, InnerSizeKeys
from megatron_lite.config.section import KeyProblem, Positive

_READS_WIDTH = OnlyIf(lambda keys: keys.reads_mlp_width, "moe_ffn_hidden_size sets the width, and no layer is an MLP")


class FeedForwardKeys(FFNConfig, InnerSizeKeys):
    activation: Literal[
        "gelu", "relu", "relu2", "softsign", "swish", "silu", "mish", "swiglu", "geglu", "reglu", "glu", "bilinear"
    ] = "gelu"
    """`relu2` is the square of `relu`. The last five are gated."""

    bias_gelu_fusion: Annotated[bool, OnlyIf(lambda keys: keys.activation == "gelu", "activation is not gelu")] = False
    """Makes `gelu` the tanh approximation, as it does in GPT-NeoX."""

    ffn_hidden_size: Annotated[Positive | None, _READS_WIDTH] = None
    """The true hidden width, gated or not. For MLPs it replaces `intermediate_size` and `expansion_factor`."""

    mlp_multiple_of: Annotated[
        Positive, SAME_FUNCTION, OnlyIf(lambda keys: keys.reads_inner_size, "ffn_hidden_size is never rounded")
    ] = 1
    """Rounds up the width that `intermediate_size` or `expansion_factor` gives."""

    use_bias_in_mlp: Annotated[
        bool, OnlyIf(lambda keys: keys.reads_mlp_bias, "routed experts follow moe_use_bias, and no layer is an MLP")
    ] = True
    """Biases in both matrices, also in those of a shared expert."""

    default_expansion = 4
    supports_cuda_graphs = supports_context_parallel = True

    @property
    def width_keys(self) -> tuple[str, ...]:
        return (*super().width_keys, "ffn_hidden_size")

    @property
    def reads_mlp_width(self) -> bool:
        return True

    @property
    def reads_mlp_bias(self) -> bool:
        return True

    @property
    def reads_inner_size(self) -> bool:
        return self.reads_mlp_width and self.ffn_hidden_size in (None, self._neox_widths()[1])

    @property
    def activation_function(self) -> str:
        return "gelu_tanh" if self.activation == "gelu" and self.bias_gelu_fusion else self.activation

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED_ACTIVATIONS

    @property
    def is_smooth(self) -> bool:
        return self.activation not in ("relu", "reglu")

    @property
    def mlp_width(self) -> int:
        return self.ffn_hidden_size or self._neox_widths()[1]

    def function(self) -> dict[str, Any]:
        activation = self.activation.replace("swish", "silu")
        return super().function() | {"ffn_hidden_size": self.mlp_width, "activation": activation}

    def _neox_widths(self) -> tuple[int, int]:
        """The hidden width as GPT-NeoX rounds it for the first matrix, and for the second."""
        size, multiple = self.inner_size, self.mlp_multiple_of
        if not self.is_gated:
            return round_up(size, 2 * multiple), round_up(size, multiple)
        size = int(2 * size / 3)
        return round_up(size, 2 * multiple) // 2, round_up(size // 2, multiple)

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if not self.reads_mlp_width:
            return self
        if self.ffn_hidden_size:
            if self.ffn_hidden_size % self.mlp_multiple_of:
                raise KeyProblem("ffn_hidden_size is never rounded; remove mlp_multiple_of", "mlp_multiple_of")
            return self
        first, second = self._neox_widths()
        if first != second or second == 0:
            share = ", of which a gated MLP gets about a third" if self.is_gated else ""
            raise KeyProblem(
                f"the inner size is {self.inner_size}{share}, and GPT-NeoX's two roundings of that disagree "
                f"({first} and {second}). Give the true hidden width as ffn_hidden_size instead",
                "expansion_factor" if self.expansion_factor else "intermediate_size",
                "activation",
                *(["mlp_multiple_of"] if self.mlp_multiple_of > 1 else []),
            )
        return self


class MLPConfig(FeedForwardKeys):
    with_experts: ClassVar[str] = "moe"
    """The type that `moe_num_experts` puts in its place."""

    def tensor_parallel_sizes(self) -> dict[str, int]:
        return {"MLP width": self.mlp_width}

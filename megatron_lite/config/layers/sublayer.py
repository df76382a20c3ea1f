"""What a mixer or an FFN type declares before torch is loaded.

A type subclasses `MixerConfig` or `FFNConfig`. Its fields are its config keys, and its validators are their checks.
Each layer gets an instance: the top-level keys, overridden by those in the layer's own entry.
"""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.layers.shared import SAME_FUNCTION, AboveZero, SharedKeys
from megatron_lite.config.precision import KernelConfig
from megatron_lite.config.section import KeyProblem, Positive


class SublayerConfig(SharedKeys):
    norm_placement: Literal["before", "after"] = "before"
    """`before`: x + f(norm(x)). `after`: x + norm(f(x)), as in OLMo 2."""

    residual_multiplier: AboveZero = 1.0
    """Scales what each mixer and FFN adds to the residual stream."""

    module_name: ClassVar[str]
    norm_name: ClassVar[str]
    """The attribute names of the sublayer and of its norm, and so their parameters' names in checkpoints."""
    lora_targets: ClassVar[tuple[str, ...]] = ()
    """The values of `lora.targets` that reach its matrices. By default the type's name."""
    finetuning_keys: ClassVar[tuple[str, ...]] = ()
    """They change the function but no weight's shape, so a fine-tune may change them."""
    training_keys: ClassVar[tuple[str, ...]] = ()
    """They change only how it trains, so a resume with other values gets a notice."""
    has_residual_dropout: ClassVar[bool] = True
    has_sharded_dropout: ClassVar[bool] = False
    """It draws random numbers for its own shard of a tensor, so each tensor-parallel rank needs other ones."""
    supports_cuda_graphs: ClassVar[bool] = False
    """When decoding, it updates its state in place and never reads a value on the host."""
    supports_context_parallel: ClassVar[bool] = False
    """It works on one context-parallel rank's part of each row. Otherwise every such rank runs it on whole rows."""
    same_function_as: ClassVar[str | None] = None
    """The name of another type that takes the same weights."""
    is_whole_layer: ClassVar[bool] = False

    @property
    def is_smooth(self) -> bool:
        """Whether its gradient is continuous. Across a kink, a rounding error changes the gradient a great deal."""
        return True

    @property
    def training_only(self) -> str | None:
        """What, apart from dropout and jitter, makes it compute another function in training than in evaluation."""
        return None

    def tensor_parallel_sizes(self) -> dict[str, int]:
        """The sizes that `model_parallel_size` must divide, by their description."""
        return {}

    def check_tensor_parallel(self, ranks: int) -> None:
        for name, size in self.tensor_parallel_sizes().items():
            if size % ranks:
                raise KeyProblem(f"{name} is {size}, which {ranks} ranks cannot share equally", "model_parallel_size")

    def context_parallel_sizes(self) -> dict[str, int]:
        """Likewise those that `model_parallel_size` x `context_parallel_size` must divide."""
        return {}

    def notices(self, kernels: KernelConfig) -> Iterator[str]:
        """Anything to point out when training starts."""
        yield from ()


class MixerConfig(SublayerConfig):
    """For a sublayer that passes information between tokens."""

    module_name = "mixer"
    norm_name = "norm"
    default_ffn: ClassVar[str] = "mlp"
    """What follows it when `ffn_config` is not set."""
    masks_documents: ClassVar[bool] = False
    """It stops at the boundaries in `context.documents`, as `document_masking` and padded prompts need."""
    is_recurrent: ClassVar[bool] = False
    """Its decoding state has a fixed size, so it can read beyond `max_position_embeddings`."""


class InnerNormKeys(MixerConfig):
    """For a mixer with RMS norms of its own inside it."""

    inner_norm_epsilon: Annotated[
        AboveZero | None, OnlyIf(lambda keys: keys.has_inner_norms, "no mixer has a norm inside it")
    ] = None
    """The epsilon of the RMS norms inside a mixer, such as Mamba-2's gated norm. By default `rms_norm_epsilon`."""

    @property
    def has_inner_norms(self) -> bool:
        return True

    @property
    def norms(self) -> set[str]:
        return {self.norm, "rmsnorm"} if self.has_inner_norms else {self.norm}

    @property
    def inner_epsilon(self) -> float:
        return self.inner_norm_epsilon or self.rms_norm_epsilon

    def function(self) -> dict[str, Any]:
        is_default = self.inner_epsilon == self.rms_norm_epsilon or not self.has_inner_norms
        return super().function() | {"inner_norm_epsilon": None if is_default else self.inner_epsilon}


class WholeLayerConfig(MixerConfig):
    """For a type that brings its own norms and residual connections, and is given the whole model's keys."""

    default_ffn = "none"
    is_whole_layer = True


class FFNConfig(SublayerConfig):
    """For a sublayer that acts on each token alone."""

    module_name = "mlp"
    norm_name = "mlp_norm"


_SETS_THE_WIDTH = OnlyIf(
    lambda keys: keys.reads_inner_size, "ffn_hidden_size sets the MLP's width; keep one of them", refuse=True
)


class InnerSizeKeys(SublayerConfig):
    """GPT-NeoX's two keys for the width inside both Mamba and the MLP."""

    intermediate_size: Annotated[Positive | None, SAME_FUNCTION, _SETS_THE_WIDTH] = None
    """The inner width of Mamba mixers and plain MLPs. A gated MLP gets about a third of it."""

    expansion_factor: Annotated[AboveZero | None, SAME_FUNCTION, _SETS_THE_WIDTH] = None
    """`intermediate_size` as a multiple of `hidden_size`. By default 4 for MLPs and 2 for Mamba."""

    default_expansion: ClassVar[int]

    @property
    def reads_inner_size(self) -> bool:
        return True

    @property
    def width_keys(self) -> tuple[str, ...]:
        return ("intermediate_size",)

    @property
    def inner_size(self) -> int:
        return self.intermediate_size or int((self.expansion_factor or self.default_expansion) * self.hidden_size)

    @model_validator(mode="after")
    def _check_inner_size(self) -> Self:
        if self.expansion_factor and self.inner_size != int(self.expansion_factor * self.hidden_size):
            raise KeyProblem("both set the inner width; keep one", "intermediate_size", "expansion_factor")
        if self.inner_size < 1:
            raise KeyProblem("this leaves no inner width; raise it", "expansion_factor")
        return self

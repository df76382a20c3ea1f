"""The keys of the mixer `mamba3`."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from megatron_lite.config.layers.sublayer import InnerNormKeys, InnerSizeKeys
from megatron_lite.config.section import KeyProblem, Positive


class Mamba3Config(InnerNormKeys, InnerSizeKeys):
    mamba3_state_size: Annotated[Positive, Field(multiple_of=2)] = 128
    """State values per channel. They are rotated in pairs, so it is even."""

    mamba3_head_size: Positive = 64
    """Channels per head."""

    mamba3_groups: Positive = 1
    """Groups of heads, each with its own B and C."""

    mamba3_rotary_pct: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of the state that is rotated by angles which depend on the input."""

    default_ffn = "none"
    default_expansion = 2
    lora_targets = ("mamba",)
    has_residual_dropout = False
    masks_documents = is_recurrent = supports_cuda_graphs = supports_context_parallel = True

    @property
    def heads(self) -> int:
        return self.inner_size // self.mamba3_head_size

    @property
    def angles(self) -> int:
        return int(self.mamba3_state_size * self.mamba3_rotary_pct) // 2

    def function(self) -> dict[str, Any]:
        return super().function() | {"intermediate_size": self.inner_size}

    def context_parallel_sizes(self) -> dict[str, int]:
        return {"Mamba-3's head count": self.heads}

    def tensor_parallel_sizes(self) -> dict[str, int]:
        return {
            "Mamba-3's head count": self.heads,
            "mamba3_groups x mamba3_state_size": self.mamba3_groups * self.mamba3_state_size,
            "mamba3_state_size x mamba3_rotary_pct / 2": self.angles,
        }

    def check_tensor_parallel(self, ranks: int) -> None:
        super().check_tensor_parallel(ranks)
        if max(ranks, self.mamba3_groups) % min(ranks, self.mamba3_groups):
            raise KeyProblem("one of them must divide the other", "model_parallel_size", "mamba3_groups")

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.inner_size % (self.mamba3_head_size * self.mamba3_groups):
            problem = f"the inner width, {self.inner_size}, must be a multiple of mamba3_head_size x mamba3_groups"
            raise KeyProblem(problem, "mamba3_head_size", "mamba3_groups", "hidden_size")
        if not self.angles:
            raise KeyProblem("this leaves no pair to rotate; raise one", "mamba3_rotary_pct", "mamba3_state_size")
        return self

"""The keys of the mixers `mamba` and `mamba2`."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from megatron_lite.config.layers.shared import SAME_FUNCTION
from megatron_lite.config.layers.sublayer import InnerNormKeys, InnerSizeKeys
from megatron_lite.config.precision import KernelConfig
from megatron_lite.config.section import KeyProblem, Positive


class StateSpaceConfig(InnerNormKeys, InnerSizeKeys):
    mamba_conv_width: Positive = 4
    """The width of the causal convolution."""

    mamba_use_bias_in_conv: bool = True
    """A bias in that convolution."""

    mamba_use_bias_in_linears: bool = False
    """Biases in the input, state and output projections."""

    mamba_selective_fp32_params: Annotated[bool, SAME_FUNCTION] = True
    """Keep `A_log` and `D` in fp32 when the rest is in 16 bits."""

    default_ffn = "none"
    default_expansion = 2
    lora_targets = ("mamba",)
    has_residual_dropout = False
    masks_documents = is_recurrent = supports_cuda_graphs = supports_context_parallel = True

    def function(self) -> dict[str, Any]:
        return super().function() | {"intermediate_size": self.inner_size}


class MambaConfig(StateSpaceConfig):
    mamba_state_size: Positive = 16
    """State values per channel."""

    mamba_dt_rank: Positive | None = None
    """The rank of the projection that gives the step size. By default `hidden_size / 16`, rounded up."""

    mamba_dt_bc_norm: Literal["none", "rmsnorm", "non_parametric_rmsnorm"] = "none"
    """An RMS norm on each of the low-rank step size, B and C: with a gain, as in Jamba, or without, as in Falcon
    Mamba. With one, `mamba_inner_func_fusion` fuses only the convolution and the scan."""

    mamba_selective_scan_fusion: Annotated[bool, SAME_FUNCTION] = False
    """Use a fused kernel for the scan, in place of a slow loop of PyTorch operators."""

    mamba_causal_conv_fusion: Annotated[bool, SAME_FUNCTION] = False
    """Use a fused kernel for the convolution."""

    mamba_inner_func_fusion: Annotated[bool, SAME_FUNCTION] = False
    """Run the whole mixer as one operation, which also saves memory. It implies the other two."""

    @property
    def dt_rank(self) -> int:
        return self.mamba_dt_rank or math.ceil(self.hidden_size / 16)

    @property
    def has_inner_norms(self) -> bool:
        return self.mamba_dt_bc_norm != "none"

    def function(self) -> dict[str, Any]:
        return super().function() | {"mamba_dt_rank": self.dt_rank}

    def context_parallel_sizes(self) -> dict[str, int]:
        return self.tensor_parallel_sizes()

    def tensor_parallel_sizes(self) -> dict[str, int]:
        return {"Mamba's inner width": self.inner_size}

    def notices(self, kernels: KernelConfig) -> Iterator[str]:
        is_fused = self.mamba_inner_func_fusion or self.mamba_selective_scan_fusion
        if not is_fused and "selective_scan" not in kernels.kernel_backends:
            yield "Mamba's scan is not fused, which is many times slower. Set mamba_inner_func_fusion: true"


class Mamba2Config(StateSpaceConfig):
    mamba2_state_size: Positive = 128
    """State values per channel."""

    mamba2_head_size: Positive = 64
    """Channels per head."""

    mamba2_groups: Positive = 1
    """Groups of heads, each with its own B and C and its own statistics in the gated norm."""

    mamba2_chunk_size: Annotated[Positive, SAME_FUNCTION] = 256
    """The most tokens in a chunk of the scan. It changes speed and memory, not the function."""

    @property
    def heads(self) -> int:
        return self.inner_size // self.mamba2_head_size

    def context_parallel_sizes(self) -> dict[str, int]:
        return {"Mamba-2's head count": self.heads}

    def tensor_parallel_sizes(self) -> dict[str, int]:
        states = self.mamba2_groups * self.mamba2_state_size
        return {"Mamba-2's head count": self.heads, "mamba2_groups x mamba2_state_size": states}

    def check_tensor_parallel(self, ranks: int) -> None:
        super().check_tensor_parallel(ranks)
        if max(ranks, self.mamba2_groups) % min(ranks, self.mamba2_groups):
            raise KeyProblem("one of them must divide the other", "model_parallel_size", "mamba2_groups")

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.inner_size % (self.mamba2_head_size * self.mamba2_groups):
            raise KeyProblem(
                f"the inner width, {self.inner_size}, must be a multiple of mamba2_head_size x mamba2_groups",
                "mamba2_head_size",
                "mamba2_groups",
                "hidden_size",
            )
        return self

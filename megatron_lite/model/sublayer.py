"""The base of mixers and FFNs: all that the rest of the package may ask of one."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from megatron_lite.model.context import Context
from megatron_lite.model.linear import Linear, matmul_flops


class AdapterSite(NamedTuple):
    """A place for a LoRA adapter."""

    path: str
    """Of a `Linear` in the sublayer."""
    part: int | None = None
    """One part of a fused projection, or all of it."""
    targets: tuple[str, ...] = ()
    """The values of `lora.targets` that ask for it. By default all those of the sublayer's type."""


class Sublayer(nn.Module):
    """Its constructor takes a `Build`. The layer around it has the norm, the dropout and the residual connection."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[tokens, hidden] to the same."""
        raise NotImplementedError

    def flops_per_token(self, seq_length: int) -> float:
        """Of the forward pass, over all ranks. By default those of its linear layers."""
        return matmul_flops(self)

    def adapter_sites(self) -> Iterator[AdapterSite]:
        """By default its hidden matrices, and so no router."""
        linears = ((path, module) for path, module in self.named_modules() if isinstance(module, Linear))
        return (AdapterSite(path) for path, linear in linears if linear.role == "matrix")

    def fused_linears(self) -> dict[nn.Module, str]:
        """The linear layers whose weights a fused kernel takes without calling them, each with the key behind that."""
        return {}

    def unfuse(self) -> None:
        """Call those layers after all."""

"""An FFN with an auxiliary loss: a ReLU MLP whose activations are pushed to zero by an L1 penalty.

megatron-lite train demo --plugin examples/sparse_mlp.py --set ffn_config=sparse_mlp --set sparsity_weight=0.1
"""

from typing import Annotated

from pydantic import NonNegativeFloat
from torch import Tensor

import megatron_lite as ml


class SparseMLPConfig(ml.FFNConfig):
    sparsity_weight: Annotated[NonNegativeFloat, ml.SAME_FUNCTION] = 0.01
    """The factor on the mean activation. It is no part of the model's function, so a resume may change it."""

    supports_context_parallel = True  # it acts on each token alone

    def tensor_parallel_sizes(self) -> dict[str, int]:
        return {"the sparse MLP's width": 4 * self.hidden_size}


class SparseMLP(ml.Sublayer):
    def __init__(self, build: ml.Build[SparseMLPConfig]) -> None:
        super().__init__()
        hidden, self.sparsity_weight = build.config.hidden_size, build.config.sparsity_weight
        self.up = ml.ColumnLinear(build, hidden, 4 * hidden, bias=False)
        self.down = ml.RowLinear(build, 4 * hidden, hidden, bias=False)

    def forward(self, x: Tensor, context: ml.Context) -> Tensor:
        activations = self.up.from_stream(x).relu()  # [tokens, this rank's channels]
        context.add_loss("sparsity_loss", self.sparsity_weight * activations, sharded=True)
        context.add_metric("active_fraction", activations > 0)
        return self.down(activations)


ml.register_ffn("sparse_mlp", SparseMLP, SparseMLPConfig)

"""The two ends of the model. Tensor parallelism splits both by vocabulary."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import ModelConfig
from megatron_lite.kernels import VocabularyShard
from megatron_lite.kernels.matmul import linear
from megatron_lite.model.build import Build, Constant
from megatron_lite.model.context import Context
from megatron_lite.model.dropout import ResidualDropout
from megatron_lite.model.future_heads import FutureHeads
from megatron_lite.model.linear import Linear, matmul_flops
from megatron_lite.model.norms import Norm
from megatron_lite.model.output import ModelOutput
from megatron_lite.model.parameters import declare
from megatron_lite.model.positions import absolute_positions, geometric_frequencies
from megatron_lite.parallel.tensor import all_gather


def _shard(build: Build[ModelConfig]) -> VocabularyShard | None:
    tp, total = build.tp, build.config.vocab_size
    if tp.size == 1:
        return None
    assert tp.group.handle is not None
    rows = -(-total // tp.size)  # the last ranks are padded
    start = min(tp.rank * rows, total)
    return VocabularyShard(start, min(rows, total - start), total, tp.group.handle)


class Embedding(nn.Module):
    def __init__(self, build: Build[ModelConfig]) -> None:
        super().__init__()
        config = build.config
        self.tp, self.shard, self.pos_emb = build.tp, _shard(build), config.pos_emb
        self.multiplier = config.embedding_multiplier * config.mup_token_factor
        self.position_multiplier = config.mup_position_factor
        self.weight = declare((config.vocab_size, config.hidden_size), build.input_init, "embedding", axis=0)
        if config.pos_emb == "learned":
            shape = (config.max_position_embeddings, config.hidden_size)
            self.positions = declare(shape, build.input_init, "embedding")
        if config.pos_emb == "sinusoidal":
            self.frequencies = Constant(geometric_frequencies(config.hidden_size, 10000))
        self.dropout = ResidualDropout(build, "embedding")

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        """[batch, length] to [tokens, hidden]."""
        x = self._look_up(tokens.flatten())
        if self.multiplier != 1:
            x = x * self.multiplier
        if self.pos_emb in ("learned", "sinusoidal"):
            positions = self.tp.local_tokens(absolute_positions(context, x.device).flatten())
            if self.pos_emb == "learned":
                if context.position is not None:  # a row that has filled the context stays in a static batch
                    positions = positions.clamp_max(len(self.positions) - 1)
                added = F.embedding(positions, self.positions)
            else:
                angles = positions[:, None] * self.frequencies.values
                added = torch.cat([angles.sin(), angles.cos()], dim=-1).to(x.dtype)
            x = x.add(added, alpha=self.position_multiplier)
        return self.dropout(x, context)

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self.shard is None:
            return F.embedding(tokens, self.weight)
        rows = tokens - self.shard.start
        elsewhere = (rows < 0) | (rows >= self.shard.size)
        found = F.embedding(rows.masked_fill(elsewhere, 0), self.weight)
        return self.tp.reduce_from_region(found.masked_fill(elsewhere[:, None], 0))

    def flops_per_token(self, seq_length: int) -> float:
        return 0


class Head(nn.Module):
    """The final norm and the projection to the vocabulary."""

    def __init__(self, build: Build[ModelConfig]) -> None:
        super().__init__()
        config = build.config
        self.tp, self.shard = build.tp, _shard(build)
        self.multiplier = config.logits_multiplier * config.mup_logit_factor
        self.shape = (config.vocab_size, config.hidden_size)
        self.matmul_flops = 2 * config.vocab_size * config.hidden_size * (1 + config.mtp_heads)
        self.norm = Norm(build, config.hidden_size)
        self.weight = declare(self.shape, build.input_init, "head" if config.no_weight_tying else "embedding", axis=0)
        outputs = config.score_head_size
        self.score = Linear(build, config.hidden_size, outputs, bias=False, role="head") if outputs else None
        self.mtp = FutureHeads(build) if config.mtp_heads else None
        self.lora: nn.Module | None = None
        self.linear_cross_entropy = build.kernels.select("linear_cross_entropy", split=self.shard is not None)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """The weighted loss if the context asks for one. Else the logits, [tokens, vocabulary]."""
        x = self.norm(x)
        if context.loss is not None:
            kernel = partial(self.linear_cross_entropy, vocabulary=self.shard)
            output = ModelOutput(
                x, context.shape, self.tp, context.cp, self._operands, kernel, self.score, context.loss_weight, self.mtp
            )
            loss = context.loss(output).double() * context.loss_weight
            return loss.to(torch.promote_types(x.dtype, torch.float32))
        return self.logits(x)

    def logits(self, x: Tensor) -> Tensor:
        """Of hidden states after the norm."""
        logits = linear(*self._operands(x))
        return logits if self.shard is None else all_gather(logits.detach().T, self.tp.group)[: self.shape[0]].T

    def flops_per_token(self, seq_length: int) -> float:
        return self.matmul_flops + (matmul_flops(self.mtp) if self.mtp else 0)

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Of the matmul that gives this rank's logits."""
        x = self.tp.copy_to_region(x if self.multiplier == 1 else x * self.multiplier)
        return (x, self.weight) if self.lora is None else self.lora(x, self.weight)

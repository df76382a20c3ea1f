"""Choosing the next token."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    """As in GPT-NeoX, 0 turns each of these off, and with all three off the choice is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 0.0

    def choose(self, logits: Tensor, randoms: Sequence[Random]) -> Tensor:
        """[batch, vocabulary] to [batch]. Each row has its own generator, so the other rows cannot affect it."""
        if not (self.temperature or self.top_k or self.top_p):
            return logits.argmax(-1)
        tokens = None
        if self.top_k or self.top_p:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        # The largest becomes 0 first, so that no temperature is small enough to overflow.
        shares = ((logits - logits.amax(-1, keepdim=True)).double() / (self.temperature or 1)).softmax(-1)
        if self.top_p:  # the token that crosses the threshold stays
            shares = shares * (shares.cumsum(-1) - shares < self.top_p)
        cumulative = shares.cumsum(-1)
        draws = cumulative.new_tensor([[1 - random.random()] for random in randoms]) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, draws)
        return (chosen if tokens is None else tokens.gather(-1, chosen)).squeeze(-1)

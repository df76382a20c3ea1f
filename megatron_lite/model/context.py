"""What a forward pass carries beside the residual stream."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from megatron_lite.kernels.attention.packing import Packing
from megatron_lite.model.initialization import derived_seed

DecodingState = dict[str, Tensor]


@dataclass
class DecodingCache:
    """What the blocks remember of the `length` tokens that they have seen. Every tensor's first axis is the batch."""

    length: int = 0
    states: dict[int, DecodingState] = field(default_factory=lambda: defaultdict(dict))


@dataclass(frozen=True)
class Objective:
    """Asks the head for a loss instead of logits."""

    targets: Tensor
    """[batch, length], negative where nothing is to be predicted."""
    weight: float = 1.0
    """The factor on the summed loss."""
    z_loss: float = 0.0


@dataclass(frozen=True)
class Context:
    shape: tuple[int, int]
    """Batch and length. The residual stream is [batch x length, hidden]."""
    documents: Tensor | None = None
    """int32 [batch, past + length]. Nothing passes between tokens whose numbers differ."""
    objective: Objective | None = None
    seed: Tensor | None = None
    """Fixes every dropout mask. A tensor on the CPU, so that a compiled block is not tied to one value."""
    past: int = 0
    """The number of tokens that came before these, when decoding."""
    state: DecodingState | None = None
    """The block's own memory of those tokens: empty at first, and updated in place."""
    packing: Packing | None = None
    """The same boundaries as `documents`, as cumulative lengths. Training makes them on the host, with the batch."""

    def for_layer(self, index: int, cache: DecodingCache | None = None) -> "Context":
        seed = None if self.seed is None else torch.tensor(derived_seed(int(self.seed), index))
        return replace(self, seed=seed, objective=None, state=None if cache is None else cache.states[index])

    def recent_documents(self, history: int = 0) -> Tensor | None:
        """The documents of the new tokens, and of up to `history` before them."""
        return None if self.documents is None else self.documents[:, max(0, self.past - history) :]

    def remember(self, name: str, new: Tensor) -> Tensor:
        """Append [batch, length, ...] to the state's buffer of that name, and return all that it holds."""
        assert self.state is not None
        end = self.past + new.shape[1]
        buffer = self.state.get(name)
        if buffer is None or buffer.shape[1] < end:  # it grows by half, so that a token costs no copy on average
            grown = new.new_empty(len(new), end + end // 2, *new.shape[2:])
            if buffer is not None:
                grown[:, : self.past] = buffer[:, : self.past]
            buffer = self.state[name] = grown
        buffer[:, self.past : end] = new
        return buffer[:, :end]

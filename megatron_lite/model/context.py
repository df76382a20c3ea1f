"""What a forward pass carries beside the residual stream."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.model.auxiliary import CHOICES, LOAD, Auxiliary, Term
from megatron_lite.model.initialization import derived_seed
from megatron_lite.model.output import ModelOutput
from megatron_lite.parallel.context import ContextParallel

DecodingState = dict[str, Tensor]


@dataclass
class DecodingCache:
    """Each layer's KV cache or recurrent state after `length` tokens. Every tensor's first axis is the batch."""

    length: int = 0
    states: dict[int, DecodingState] = field(default_factory=lambda: defaultdict(dict))

    def admit(self, context: "Context", device: torch.device) -> "Context":
        """Count a pass's tokens, and tell its context of those before them."""
        past, self.length = self.length, self.length + context.shape[1]
        return replace(context, past=past)


@dataclass(kw_only=True)
class StaticCache(DecodingCache):
    """For a CUDA graph: after the prompt, each pass takes one token and runs the same operators on the same memory.

    So `length` stays the prompt's, and the count goes on in `position`, on the device.
    """

    capacity: int
    """The tokens that its buffers hold. `documents` covers as many, and starts no new one after the prompt."""
    position: Tensor | None = None

    def admit(self, context: "Context", device: torch.device) -> "Context":
        if self.position is not None:
            return replace(context, past=self.length, position=self.position.add_(1))
        self.length = context.shape[1]
        self.position = torch.full((1,), self.length - 1, device=device)
        documents = None if context.documents is None else context.documents[:, : self.length]
        return replace(context, documents=documents, capacity=self.capacity)


@dataclass(frozen=True)
class Context:
    shape: tuple[int, int]
    """Batch and length. The residual stream is [batch x length, hidden]."""
    documents: Tensor | None = None
    """int32 [batch, past + length]. Nothing passes between tokens whose numbers differ."""
    loss: Callable[[ModelOutput], Tensor] | None = None
    """Asks the head for this loss instead of logits."""
    loss_weight: float = 1.0
    seed: Tensor | None = None
    """Fixes every dropout mask. A tensor on the CPU, so that a compiled layer is not tied to one value."""
    past: int = 0
    """The number of tokens that came before these, when decoding."""
    state: DecodingState | None = None
    """This layer's KV cache or recurrent state: empty at first, and updated in place."""
    packing: PackedSequences | None = None
    """The same boundaries as `documents`, as cumulative lengths. Training makes them on the host, with the batch."""
    capacity: int | None = None
    """For the prompt of a `StaticCache`: how many tokens the state's buffers must hold."""
    position: Tensor | None = None
    """For its later steps: the new token's index, [1]. It stands in for `past`, which stays the prompt's length."""
    auxiliary: Auxiliary | None = None
    """Takes the layers' own losses and metrics. Without it they are dropped."""
    terms: dict[str, Term] = field(default_factory=dict)
    """Those of the layer that is running."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """For the updates of saved buffers: the running layer's, or outside a layer all of this micro-batch's."""
    keeps_choices: bool = False
    """For `verify`: a router's choices are kept among the terms."""
    replayed_choices: Tensor | None = None
    """For its reference: the run's choices, which the layer follows. Else a tie could be rounded either way."""
    cp: ContextParallel = field(default_factory=ContextParallel)
    """The ranks that share each row. `shape` and the positions are this rank's, and `documents` covers whole rows."""

    def add_loss(self, name: str, values: Tensor, sharded: bool = False) -> None:
        """Add the mean of `values` over the global batch to the objective, and log it as `train/NAME`.

        Give a value for each token or each row, so that the micro-batch size does not matter. With `sharded`, each
        tensor-parallel rank gives those of its own heads or channels. Several layers' losses of one name are summed.
        """
        self._add(name, Term(values.float().mean(), is_loss=True, is_sharded=sharded))

    def add_metric(self, name: str, values: Tensor) -> None:
        """Log the mean of `values`, over the global batch and over the layers that give them, as `train/NAME`."""
        self._add(name, Term(values.detach().float().mean(), is_loss=False, is_sharded=False))

    def add_statistics(self, buffer: str, values: Tensor) -> None:
        """Count `values` towards the next update of the layer's saved buffer of that name.

        Give a sum over the tokens of the layer's input. For a buffer that is sharded, give one over all tokens.
        """
        self.statistics[buffer] = values.detach().double() + self.statistics.get(buffer, 0)

    def add_load(self, tokens: Tensor) -> None:
        """Count the tokens that each of the layer's experts got, of those in the layer's input."""
        self._add(LOAD, Term(tokens.detach(), is_loss=False, is_sharded=False))

    def decide(self, choices: Tensor) -> Tensor:
        """A router's choices, [tokens, top_k], to those that it is to follow."""
        if self.keeps_choices:
            of_rows = self.cp.gather(choices.unflatten(0, self.shape)).flatten(0, 1)
            self._add(CHOICES, Term(of_rows, is_loss=False, is_sharded=False))
        return choices if self.replayed_choices is None else self.replayed_choices

    def _add(self, name: str, term: Term) -> None:
        if name in self.terms:
            raise ValueError(f"this layer has added '{name}' already. Add it once, or use two names")
        self.terms[name] = term

    def for_layer(self, index: int, cache: DecodingCache | None = None) -> "Context":
        seed = None if self.seed is None else torch.tensor(derived_seed(int(self.seed), index))
        state = None if cache is None else cache.states[index]
        return replace(self, seed=seed, loss=None, state=state, auxiliary=None, terms={}, statistics={})

    def sharded(self, cp: ContextParallel) -> "Context":
        """From that of whole rows, to that of this rank's tokens."""
        if cp.size == 1:
            return self
        batch, length = self.shape
        if length % cp.size:
            raise ValueError(f"context_parallel_size {cp.size} does not divide rows of {length} tokens")
        seed = None if self.seed is None else torch.tensor(derived_seed(int(self.seed), "cp", cp.rank))
        return replace(self, shape=(batch, length // cp.size), seed=seed, cp=cp)

    def positions(self, device: torch.device) -> Tensor:
        """[length]: the new tokens' indices in their rows."""
        if self.position is not None:
            return self.position
        first = self.past + self.cp.rank * self.shape[1]
        return torch.arange(first, first + self.shape[1], device=device)

    def recent_documents(self, history: int = 0) -> Tensor | None:
        """The documents of the new tokens, and of the `history` before them, which may begin before the row."""
        if self.documents is None:
            return None
        if self.position is None and history <= self.past:
            return self.documents[:, self.past - history :]
        first = self.past if self.position is None else self.position
        indices = first + torch.arange(-history, self.cp.size * self.shape[1], device=self.documents.device)
        return self.documents.index_select(1, indices.clamp_min(0))

    def remember(self, name: str, new: Tensor) -> Tensor:
        """Append [batch, length, ...] to the state's buffer of that name, and return all that it holds."""
        assert self.state is not None
        if self.position is not None:  # the whole buffer, with zeros after the new token
            return self.state[name].index_copy_(1, self.position, new)
        end = self.past + new.shape[1]
        buffer = self.state.get(name)
        if buffer is None or buffer.shape[1] < end:  # it grows by half, so that a token costs no copy on average
            allocate = new.new_zeros if self.capacity else new.new_empty
            grown = allocate(len(new), self.capacity or end + end // 2, *new.shape[2:])
            if buffer is not None:
                grown[:, : self.past] = buffer[:, : self.past]
            buffer = self.state[name] = grown
        buffer[:, self.past : end] = new
        return buffer[:, :end]

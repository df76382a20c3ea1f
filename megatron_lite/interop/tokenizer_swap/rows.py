"""The new embedding while it is being made: each row is copied, combined from old rows, or sampled."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.interop.tokenizer_swap.hidden import find_hidden
from megatron_lite.interop.tokenizer_swap.vocabulary import Vocabulary

SIMILARITIES_AT_ONCE = 1 << 23


class TokenVectors(NamedTuple):
    """Auxiliary vectors [ids, dimensions] of those tokens that have one."""

    ids: list[int]
    values: Tensor

    def among(self, wanted: Iterable[int]) -> "TokenVectors":
        kept = set(wanted)
        places = [place for place, id_ in enumerate(self.ids) if id_ in kept]
        return TokenVectors([self.ids[place] for place in places], self.values[places])


class NewEmbeddings:
    """Each dimension is treated alone, so an untied head is simply more columns beside the embedding's."""

    def __init__(self, old: Vocabulary, new: Vocabulary, old_values: Tensor, row_count: int, seed: int) -> None:
        self.old, self.new, self.old_values = old, new, old_values
        # An untrained row is of no use to any method, so it is overwritten with the mean of its stand-ins.
        self._instead, self._hidden_in_new = find_hidden(old), find_hidden(new)
        self._untrained = {id_: old_values[id_].clone() for id_ in self._instead}
        for id_, parts in self._instead.items():
            old_values[id_] = old_values[parts].mean(0)
        self.values = old_values.new_empty(row_count, old_values.shape[1])
        self.unset = set(new.tokens)
        self.counts = Counter({"copied": 0, "combined": 0, "sampled": 0})
        self._generator = torch.Generator().manual_seed(seed)

        # Padding rows must never be predicted. The old padding rows have learnt that; the mean is never the argmax.
        spare = [old_values[id_] for id_ in range(len(old_values)) if id_ not in old.tokens] or [old_values.mean(0)]
        for number, id_ in enumerate(id_ for id_ in range(row_count) if id_ not in new.tokens):
            self.values[id_] = spare[number % len(spare)]

    def copy(self, old_id_of: Mapping[int, int]) -> None:
        self._set(list(old_id_of), self.old_values[list(old_id_of.values())], "copied")
        for id_, old_id in old_id_of.items():
            if old_id in self._instead and id_ in self._hidden_in_new:  # it has learnt never to be predicted
                self.values[id_] = self._untrained[old_id]
            elif len(self._instead.get(old_id, ())) > 1:
                self.counts.update(copied=-1, combined=1)

    def sample(self, ids: Iterable[int], mean: Tensor | float, deviation: Tensor | float) -> None:
        ids = sorted(ids)
        noise = torch.randn(len(ids), self.values.shape[1], generator=self._generator)
        self._set(ids, noise.mul_(deviation).add_(mean), "sampled")

    def sample_like(self, ids: Iterable[int], old_ids: Iterable[int], spread: float) -> None:
        """From a normal with those old rows' mean in each dimension, and `spread` times their deviation."""
        deviation, mean = torch.std_mean(self.old_values[list(old_ids)], dim=0, correction=0)
        self.sample(ids, mean, spread * deviation)

    def combine(self, new: TokenVectors, old: TokenVectors, weigh: Callable[[Tensor], Tensor]) -> None:
        """Make each row a weighted sum of old rows. `weigh` turns cosines [some new, old] into mostly zero weights."""
        keys, old_ids = F.normalize(old.values), torch.tensor(old.ids)
        at_once = max(1, SIMILARITIES_AT_ONCE // len(keys))
        for first in range(0, len(new.ids), at_once):
            weights = weigh(F.normalize(new.values[first : first + at_once]) @ keys.T)
            rows, columns = weights.nonzero(as_tuple=True)
            starts = torch.searchsorted(rows.contiguous(), torch.arange(len(weights)))
            sums = F.embedding_bag(
                old_ids[columns], self.old_values, starts, mode="sum", per_sample_weights=weights[rows, columns]
            )
            self._set(new.ids[first : first + at_once], sums, "combined")

    def _set(self, ids: list[int], values: Tensor, how: str) -> None:
        self.values[ids] = values
        self.unset.difference_update(ids)
        self.counts[how] += len(ids)

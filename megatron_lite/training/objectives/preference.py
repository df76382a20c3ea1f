"""What DPO, KTO and reward models share: a sample is an example of one or two whole sequences."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config import NeoXArgs
from megatron_lite.config.preference_checks import obstacle_to_packing
from megatron_lite.data import SampleStream
from megatron_lite.data.preferences.sequences import RowFormat, Sequence, lay_out, mismatched, read_example
from megatron_lite.model.output import ModelOutput
from megatron_lite.training.objectives.base import Batch, Objective

COMPILED_LENGTHS = 4  # of a packed row; each is a graph of its own


class PreferenceObjective(Objective):
    """The loss is a mean over examples. A batch has these fields, with a pair's chosen sequence first:

    - `spans` [sequences, 2]: where each sequence begins and ends among the batch's flattened tokens.
    - `reference` [sequences]: each one's summed log-probability under the reference, if the objective uses one.
    - `desirable` [examples]: false for an example whose reward is negative.
    """

    uses_reference: bool = True
    uses_mismatches: ClassVar[bool] = False
    """Its `prepass` sees each prompt with the completion of the next example in the global batch."""

    def __init__(self, config: NeoXArgs) -> None:
        super().__init__(config)
        self.keys, self.per_example = config.preferences, config.loss.sequences_per_sample
        self.packs = config.loss.document_masking and obstacle_to_packing(config.model) is None
        """A micro-batch's sequences share one row, so that nothing is spent on padding."""
        self.reference: dict[int, float] = {}
        """By `Sequence.digest`. `ReferenceModel` fills it before a batch is read."""

    def losses(self, output: ModelOutput, batch: Batch) -> Tensor:
        """[examples]."""
        raise NotImplementedError

    def loss(self, output: ModelOutput, batch: Batch) -> Tensor:
        output.add_metric("tokens_per_example", batch.fields["spans"].diff())
        return self.losses(output, batch).sum()

    def count(self, batch: Batch) -> float:
        return len(batch.fields["spans"]) // self.per_example

    def read(self, stream: SampleStream, samples: range, global_batch: range, packs: bool = True) -> Batch:
        """One micro-batch."""
        own, mismatches, rewards = self.sequences(stream, samples, global_batch)
        batch = self._with_reference(self.collate(own, samples.start, packs), own)
        batch = replace(batch, fields={**batch.fields, "desirable": torch.tensor(rewards) >= 0})
        if mismatches:
            others = self._with_reference(self.collate(mismatches, samples.start, packs), mismatches)
            return replace(batch, for_prepass=others)
        return batch

    def sequences(
        self, stream: SampleStream, samples: range, global_batch: range
    ) -> tuple[list[Sequence], list[Sequence], list[float]]:
        """Those of some samples, their mismatches, and each sample's reward."""
        examples = [read_example(stream, sample, self.config.loss) for sample in samples]
        own, mismatches = [each for example in examples for each in example.sequences], []
        if self.uses_mismatches:
            following = samples.stop if samples.stop in global_batch else global_batch.start
            others = [*own[1:], *read_example(stream, following, self.config.loss).sequences]
            mismatches = [mismatched(*two, stream.seq_length) for two in zip(own, others, strict=True)]
        return own, mismatches, [example.reward for example in examples]

    def collate(self, sequences: list[Sequence], first_sample: int = 0, packs: bool = True) -> Batch:
        tokens, targets, documents, spans = map(torch.from_numpy, lay_out(sequences, self._format(sequences, packs)))
        return Batch(first_sample, tokens, targets, documents, {"spans": spans}, target_count=int((targets >= 0).sum()))

    def log_ratios(self, output: ModelOutput, batch: Batch) -> tuple[Tensor, Tensor]:
        """[sequences] each: log p(completion | prompt) less the reference's, and that log-probability itself."""
        log_probs = sequence_log_probs(output, batch)
        return log_probs - batch.fields.get("reference", 0.0), log_probs

    def _format(self, sequences: list[Sequence], packs: bool) -> RowFormat:
        config = self.config
        assert config.batch.seq_length is not None
        if not (packs and self.packs):
            return RowFormat(config.batch.seq_length, packs=False)
        # The ranks that share a row cut it evenly, and float8's matmuls need multiples of 16.
        multiple = (
            config.layout.tensor_size * config.layout.context_size * (16 if config.precision.float8_recipe else 1)
        )
        if config.kernels.compile:
            multiple *= -(-len(sequences) * config.batch.seq_length // (COMPILED_LENGTHS * multiple))
        return RowFormat(multiple, packs=True)

    def _with_reference(self, batch: Batch, sequences: list[Sequence]) -> Batch:
        if not self.uses_reference:
            return batch
        values = np.array([self.reference[each.digest] for each in sequences])
        return replace(batch, fields={**batch.fields, "reference": torch.from_numpy(values)})


def sequence_log_probs(output: ModelOutput, batch: Batch) -> Tensor:
    """[sequences] in float64, since a margin is a small difference between long sums."""
    log_probs = output.log_probs(batch.targets, batch.target_count).flatten()
    firsts, ends = batch.fields["spans"].T[..., None]
    positions = torch.arange(len(log_probs), device=log_probs.device)
    # A masked sum, since a GPU's scatter-add would add in any order.
    return log_probs.where((positions >= firsts) & (positions < ends), 0.0).sum(1, dtype=torch.float64)


def add_pair_metrics(output: ModelOutput, chosen: Tensor, rejected: Tensor) -> None:
    """From the rewards of a batch's pairs."""
    output.add_metric("accuracy", chosen > rejected)
    output.add_metric("margin", chosen - rejected)
    output.add_metric("chosen_reward", chosen)
    output.add_metric("rejected_reward", rejected)

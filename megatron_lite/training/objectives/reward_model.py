"""A reward model under the Bradley-Terry loss (Ouyang et al. 2022)."""

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.model.output import ModelOutput
from megatron_lite.training.objectives.base import Batch
from megatron_lite.training.objectives.preference import PreferenceObjective, add_pair_metrics


class RewardModel(PreferenceObjective):
    """-log sigmoid(r(chosen) - r(rejected)), where r is the score head's output at a sequence's last input.

    Only differences of rewards reach that loss, so `z_loss` x (r(chosen)^2 + r(rejected)^2) can keep them near 0.
    """

    score_size = 1
    uses_reference = False

    def losses(self, output: ModelOutput, batch: Batch) -> Tensor:
        rewards = output.scores.flatten()[batch.fields["spans"][:, 1] - 1]
        chosen, rejected = rewards.view(-1, 2).unbind(1)
        add_pair_metrics(output, chosen, rejected)
        return -F.logsigmoid(chosen - rejected) + self.config.loss.z_loss * (chosen.square() + rejected.square())

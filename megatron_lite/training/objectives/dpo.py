"""Direct preference optimization (Rafailov et al. 2023)."""

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config import NeoXArgs
from megatron_lite.model.output import ModelOutput
from megatron_lite.training.objectives.base import Batch
from megatron_lite.training.objectives.preference import PreferenceObjective, add_pair_metrics


class DPO(PreferenceObjective):
    """-log sigmoid(r(chosen) - r(rejected)), where r = beta log(p / p_reference)."""

    def __init__(self, config: NeoXArgs) -> None:
        super().__init__(config)
        self.uses_reference = not self.keys.dpo_reference_free

    def losses(self, output: ModelOutput, batch: Batch) -> Tensor:
        log_ratios, log_probs = self.log_ratios(output, batch)
        chosen, rejected = (self.keys.dpo_beta * log_ratios).view(-1, 2).unbind(1)
        add_pair_metrics(output, chosen, rejected)
        output.add_metric("chosen_log_prob", log_probs[0::2])
        output.add_metric("rejected_log_prob", log_probs[1::2])
        return -F.logsigmoid(chosen - rejected)

"""Next-token prediction."""

from torch import Tensor

from megatron_lite.model.output import ModelOutput
from megatron_lite.training.objectives.base import Batch, Objective


class LanguageModelLoss(Objective):
    main_metric = "lm_loss"

    def loss(self, output: ModelOutput, batch: Batch) -> Tensor:
        z_loss = self.config.loss.z_loss
        result = output.cross_entropy(batch.targets, z_loss)
        output.add_metric("lm_loss", result.token_losses)
        if z_loss:
            output.add_metric("z_loss", result.loss - result.token_losses.sum())
        if self.config.logging.log_logit_mean:
            output.add_metric("logit_mean", result.logit_sum)
        return result.loss

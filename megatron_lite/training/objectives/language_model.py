"""Next-token prediction."""

from torch import Tensor

from megatron_lite.model.output import ModelOutput
from megatron_lite.training.objectives.base import Batch, Objective
from megatron_lite.training.objectives.multi_token import future_loss, future_targets


class LanguageModelLoss(Objective):
    main_metric = "lm_loss"

    def fields(self, batch: Batch) -> dict[str, Tensor]:
        heads = self.config.model.mtp_heads
        return {"mtp_targets": future_targets(batch, heads)} if heads else {}

    def loss(self, output: ModelOutput, batch: Batch) -> Tensor:
        z_loss = self.config.loss.z_loss
        result = output.cross_entropy(batch.targets, z_loss, batch.target_count)
        output.add_metric("lm_loss", result.token_losses)
        if z_loss:
            output.add_metric("z_loss", result.loss - result.token_losses.sum())
        if self.config.logging.log_logit_mean:
            output.add_metric("logit_mean", result.logit_sum)
        if self.config.model.mtp_heads:
            return result.loss + future_loss(output, batch.fields["mtp_targets"], self.config.model.mtp_loss_weight)
        return result.loss

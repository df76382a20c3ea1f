"""Kahneman-Tversky optimization (Ethayarajh et al. 2024), on single examples that are desirable or not."""

import torch
from torch import Tensor

from megatron_lite.model.output import ModelOutput
from megatron_lite.training.objectives.base import Batch
from megatron_lite.training.objectives.preference import PreferenceObjective


class KTO(PreferenceObjective):
    """weight x (1 - sigmoid(+-beta (log(p / p_reference) - z))), with + for a desirable example.

    z estimates the KL divergence from the reference, and has no gradient. It is the mean log-ratio of the global
    batch's mismatched prompts and completions, or 0 if that is negative.
    """

    uses_mismatches = True

    def prepass(self, output: ModelOutput, batch: Batch) -> dict[str, Tensor]:
        log_ratios, _ = self.log_ratios(output, batch)
        return {"log_ratios": log_ratios.sum(), "examples": torch.ones_like(log_ratios).sum()}

    def losses(self, output: ModelOutput, batch: Batch) -> Tensor:
        keys, desirable, (log_ratios, _) = self.keys, batch.fields["desirable"], self.log_ratios(output, batch)
        kl = (batch.totals["log_ratios"] / batch.totals["examples"]).clamp_min(0)
        gains = keys.kto_beta * (log_ratios - kl).where(desirable, kl - log_ratios)
        weights = torch.full_like(gains, keys.kto_desirable_weight).where(desirable, keys.kto_undesirable_weight)

        output.add_metric("accuracy", gains > 0)
        output.add_metric("kl", kl.expand_as(gains))
        for name, is_such in (("desirable", desirable), ("undesirable", ~desirable)):
            output.add_metric(f"{name}_share", is_such)
            output.add_metric(f"{name}_reward", keys.kto_beta * log_ratios * is_such)
        return weights * (-gains).sigmoid()

    def final_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """Each kind's reward becomes a mean over that kind alone, and is left out if there is none of it."""
        metrics, rewards = dict(metrics), {}
        for name in ("desirable", "undesirable"):
            total, share = metrics.pop(f"{name}_reward"), metrics.pop(f"{name}_share")
            if share:
                rewards[f"{name}_reward"] = total / share
        if len(rewards) == 2:
            rewards["margin"] = rewards["desirable_reward"] - rewards["undesirable_reward"]
        return metrics | rewards

"""Objectives that use all that one can declare, each with the same loss written out over a whole global batch."""

import torch
import torch.nn.functional as F

import megatron_lite as ml
from tests.support import ROOT


class Everything(ml.Objective):
    """Each row's mean log-probability is held to the batch's, by a weight that depends on the row's number."""

    score_size = 2

    def fields(self, batch):
        return {"weights": 1.0 + (batch.first_sample + torch.arange(len(batch.tokens))) % 3}

    def count(self, batch):
        return float(batch.fields["weights"].sum())

    def prepass(self, output, batch):
        return {"total": output.log_probs(batch.targets).mean(1).sum(), "rows": torch.tensor(len(batch.tokens))}

    def loss(self, output, batch):
        margins = output.log_probs(batch.targets).mean(1) - batch.totals["total"] / batch.totals["rows"]
        output.add_metric("margin", margins * batch.fields["weights"])
        losses = F.softplus(-margins) + (output.scores.mean(1) - 1).square().sum(1) + output.hidden[:, -1, 0].tanh()
        return (losses * batch.fields["weights"]).sum()

    @staticmethod
    def written_out(model, logits, hidden, targets, first_sample):
        log_probs = -F.cross_entropy(logits.transpose(1, 2), targets, reduction="none").mean(1)
        margins, scores = log_probs - log_probs.mean().detach(), hidden @ model.head.score.weight.T
        losses = F.softplus(-margins) + (scores.mean(1) - 1).square().sum(1) + hidden[:, -1, 0].tanh()
        weights = 1.0 + (first_sample + torch.arange(len(targets))) % 3
        return {"loss": (losses * weights).sum() / weights.sum(), "margin": (margins * weights).sum() / weights.sum()}


class ScoresAlone(ml.Objective):
    """It gives the vocabulary's head no gradient."""

    score_size = 1

    def count(self, batch):
        return len(batch.tokens)

    def loss(self, output, batch):
        return (output.scores[:, -1, 0] - batch.tokens[:, -1] / 100).square().sum()


def register():
    ml.register_objective("everything", Everything)
    ml.register_objective("scores", ScoresAlone)
    ml.load_plugin(ROOT / "examples/sparse_mlp.py")


def train_each(configs):
    from tests import ranks

    register()
    ranks.train_each(configs)

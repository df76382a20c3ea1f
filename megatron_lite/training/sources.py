"""For a blend: the tokens that each dataset has given, and the training loss on its rows."""

import numpy as np
import torch
import torch.distributed as dist

from megatron_lite.data import SampleStream
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.passes import Pass


def source_metrics(stream: SampleStream, samples: range, forward: Pass, engine: Engine) -> dict[str, float]:
    """Collective. Only of the datasets in this step's batch, since a blend may have thousands."""
    if len(stream.names) == 1:
        return {}
    by_row = torch.zeros(2, len(samples), dtype=torch.float64, device=engine.device)
    for first_sample, losses_and_targets in forward.row_losses.items() if engine.mesh.counts_rows else ():
        by_row.narrow(1, first_sample - samples.start, losses_and_targets.shape[1]).copy_(losses_and_targets)
    dist.all_reduce(by_row)

    datasets, tokens = stream.datasets(samples.start, len(samples)), stream.tokens_read(samples.stop)
    losses, targets = (np.bincount(datasets, each) for each in by_row.cpu().numpy())
    metrics: dict[str, float] = {}
    for dataset in np.unique(datasets).tolist():
        metrics[f"data/{stream.names[dataset]}/tokens"] = tokens[dataset]
        if targets[dataset]:
            metrics[f"data/{stream.names[dataset]}/lm_loss"] = float(losses[dataset] / targets[dataset])
    return metrics

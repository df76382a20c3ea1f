"""Divide the layers among pipeline stages, so that the slowest stage is as fast as it can be."""

from itertools import accumulate, pairwise

from megatron_lite.model.stack import LanguageModel


def balance_stages(whole: LanguageModel, seq_length: int, stages: int) -> list[range]:
    """The depths of each stage's layers. The first stage also has the embedding, and the last the head."""
    embedding, *costs, head = (layer.flops_per_token(seq_length) for layer in whole.layers)
    costs[0] += embedding
    costs[-1] += head
    before = [0.0, *accumulate(costs)]

    # best[end]: for the first `end` layers in the stages so far, (slowest stage, sum of squares, boundaries).
    best: dict[int, tuple[float, float, tuple[int, ...]]] = {0: (0.0, 0.0, (0,))}
    for _ in range(stages):
        best = {
            end: min(
                (max(slowest, cost := before[end] - before[start]), squares + cost**2, (*boundaries, end))
                for start, (slowest, squares, boundaries) in best.items()
                if start < end
            )
            for end in range(min(best) + 1, len(costs) + 1)
        }
    return [range(start, end) for start, end in pairwise(best[len(costs)][2])]

"""The log-likelihood of continuations. Logits are computed only where a continuation needs them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from megatron_lite.inference.predictor import Predictor, batches_by_length, padded

LOGIT_ROWS = 256  # at a time, since they are far wider than anything else in the model


class ScoringRequest(NamedTuple):
    """Its context may not be empty, and without its last token it must fit the model."""

    context: Sequence[int]
    continuation: Sequence[int]


class Score(NamedTuple):
    log_likelihood: float
    is_greedy: bool


def score(predictor: Predictor, requests: Sequence[ScoringRequest]) -> list[Score]:
    # Choices that differ only in their last token, such as A, B, C and D, share one row.
    sharers: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, (context, continuation) in enumerate(requests):
        if continuation:
            sharers[(*context, *continuation[:-1])].append(index)
    rows = list(sharers)

    @torch.no_grad()
    def score_batch(batch: list[int]) -> dict[int, Score]:
        # Padding on the right needs no mask: no real token can see it.
        stream = predictor.transform(padded([rows[each] for each in batch], predictor.device))
        members = [(row, index) for row, each in enumerate(batch) for index in sharers[rows[each]]]
        picks = [
            (row, len(requests[index].context) - 1 + offset, token)
            for row, index in members
            for offset, token in enumerate(requests[index].continuation)
        ]
        figures = []
        for chunk in torch.tensor(picks, device=predictor.device).split(LOGIT_ROWS):
            row, position, target = chunk.unbind(1)
            logits = predictor.logits(stream[row, position])
            log_likelihood = logits.log_softmax(-1).gather(1, target[:, None])[:, 0]
            figures.append(torch.stack([log_likelihood, logits.argmax(-1) == target]))
        spans = torch.cat(figures, 1).cpu().double().split([len(requests[each].continuation) for _, each in members], 1)
        return {
            index: Score(float(span[0].sum()), bool(span[1].all()))
            for (_, index), span in zip(members, spans, strict=True)
        }

    batches = batches_by_length([len(row) for row in rows], predictor.batch_tokens)
    scores = {index: each for found in predictor.map(score_batch, batches) for index, each in found.items()}
    return [scores.get(index, Score(0.0, True)) for index in range(len(requests))]

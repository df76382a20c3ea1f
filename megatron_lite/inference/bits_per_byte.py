"""A checkpoint's loss on some text, in a unit that does not depend on its tokenizer."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from megatron_lite.config import load_config
from megatron_lite.inference.loading import load
from megatron_lite.inference.scoring import ScoringRequest, score

SAMPLE_BYTES = 16_000


def first_passages(passages: Iterable[str]) -> list[str]:
    sample, size = [], 0
    for passage in passages:
        sample.append(passage)
        if (size := size + len(passage.encode())) >= SAMPLE_BYTES:
            break
    return sample


def bits_per_byte(checkpoint: Path, texts: Sequence[str]) -> float:
    """Each text is scored alone, after BOS or else an end-of-document token, in windows that fill the context."""
    _, predictor, codec = load(load_config([], {"load": checkpoint}))
    begin, width = codec.tokenizer.eod_id if codec.bos_id is None else codec.bos_id, predictor.context_length
    rows = ([begin, *ids] for ids in codec.tokenizer.encode_batch(texts))
    windows = [
        ScoringRequest(row[at : at + 1], row[at + 1 : at + 1 + width])
        for row in rows
        for at in range(0, len(row) - 1, width)
    ]
    nats = -sum(each.log_likelihood for each in score(predictor, windows))
    return nats / math.log(2) / sum(len(text.encode()) for text in texts)

"""The interface of a model to generation and scoring, the same for a whole model and a sharded one."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from megatron_lite.inference.graphs import CudaGraphs
from megatron_lite.model import Context, DecodingCache, LanguageModel

Job = TypeVar("Job")
Result = TypeVar("Result")


class Predictor:
    """A whole model in this process."""

    def __init__(self, model: LanguageModel, batch_tokens: int = 4096) -> None:
        config = model.config
        self.model, self.batch_tokens = model, batch_tokens
        self.device = next(iter(model.weights.values())).device
        self.context_length = config.max_position_embeddings
        self.is_unbounded = config.has_unbounded_context
        self.can_pad = all(mixer.config.masks_documents for mixer in config.mixers)  # padding is a separate document
        uncapturable = [each.name for each in config.sublayers if not each.config.supports_cuda_graphs]
        obstacle = f"'{uncapturable[0]}' layers do not declare that they support one" if uncapturable else None
        self.graphs = CudaGraphs(self.device, obstacle) if self.device.type == "cuda" else None

    def transform(self, tokens: Tensor, documents: Tensor | None = None, cache: DecodingCache | None = None) -> Tensor:
        """[batch, length] to the residual stream before the head, [batch, length, hidden]."""
        context = Context((len(tokens), tokens.shape[1]), documents)
        return self.model.transform(tokens, context, cache).unflatten(0, context.shape)

    def logits(self, stream: Tensor) -> Tensor:
        """Chosen rows of that stream, [n, hidden], to fp32 [n, vocabulary]."""
        assert self.model.head is not None
        return self.model.head(stream, Context((1, len(stream)))).float()

    def map(self, work: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
        return [work(job) for job in tqdm(jobs, unit="batch", leave=False, delay=2, disable=None)]


def batches_by_length(lengths: Sequence[int], batch_tokens: int, equal: bool = False) -> list[list[int]]:
    """Indices, grouped so that little is padding. The longest come first, so that a lack of memory shows at once."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batches[-1][0]] if batches else 0
        if not batches or width * (len(batches[-1]) + 1) > batch_tokens or (equal and lengths[index] != width):
            batches.append([])
        batches[-1].append(index)
    return batches


def padded(rows: Sequence[Sequence[int]], device: torch.device, left: bool = False) -> Tensor:
    width = max(map(len, rows))
    filled = [[*[0] * (width - len(row)), *row] if left else [*row, *[0] * (width - len(row))] for row in rows]
    return torch.tensor(filled, device=device)

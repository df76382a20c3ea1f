"""Continue prompts token by token. A prompt takes one pass, and each new token then reads the decoding cache."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from random import Random

import torch
from torch import Tensor

from megatron_lite.inference.predictor import Predictor, batches_by_length
from megatron_lite.inference.sampling import Sampling
from megatron_lite.inference.steps import GrowingSteps, StaticSteps
from megatron_lite.utils.errors import UserError


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    max_tokens: int
    seed: int = 0
    is_enough: Callable[[list[int]], bool] | None = None
    """Called with the new tokens after each step. It may end the sample."""


@dataclass
class Continuation:
    tokens: list[int] = field(default_factory=list)
    finished: bool = False
    """The model gave a stop token. That token is not among `tokens`."""
    logits: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Decoder:
    predictor: Predictor
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: Collection[int] = ()
    recompute: bool = False
    keep_logits: bool = False

    def __call__(self, prompts: Sequence[Prompt]) -> list[Continuation]:
        longest_reply = max((prompt.max_tokens for prompt in prompts), default=0)
        lengths = [len(prompt.tokens) + longest_reply for prompt in prompts]
        batches = batches_by_length(lengths, self.predictor.batch_tokens, equal=not self.predictor.can_pad)
        done = self.predictor.map(lambda batch: self._decode([prompts[index] for index in batch]), batches)
        by_index = {index: each for pair in zip(batches, done, strict=True) for index, each in zip(*pair, strict=True)}
        return [by_index[index] for index in range(len(prompts))]

    @torch.no_grad()
    def _decode(self, prompts: list[Prompt]) -> list[Continuation]:
        results, randoms = [Continuation() for _ in prompts], [Random(prompt.seed) for prompt in prompts]
        active = list(range(len(prompts)))
        steps = self._steps(prompts)
        logits = steps.start()
        while True:
            if logits.sum().isnan() and logits.isnan().any():
                raise UserError("the model's logits are not finite. If it runs in fp16, use bfloat16 or fp32")
            chosen = self.sampling.choose(logits, [randoms[index] for index in active])
            going = [
                row
                for row, (index, token) in enumerate(zip(active, chosen.tolist(), strict=True))
                if self._extend(prompts[index], results[index], token, logits[row])
            ]
            if not going:
                return results
            if len(going) < len(active):
                active, chosen = [active[row] for row in going], chosen[going]
                steps.keep(going)
            logits = steps.advance(chosen)

    def _steps(self, prompts: list[Prompt]) -> GrowingSteps | StaticSteps:
        predictor, rows = self.predictor, [prompt.tokens for prompt in prompts]
        if predictor.graphs is not None and not self.recompute:
            if predictor.graphs.obstacle is None:
                return StaticSteps(predictor, predictor.graphs, rows, max(prompt.max_tokens for prompt in prompts))
            predictor.graphs.explain()
        return GrowingSteps(predictor, rows, self.recompute)

    def _extend(self, prompt: Prompt, result: Continuation, token: int, logits: Tensor) -> bool:
        """Returns whether the sample goes on."""
        if token in self.stop_ids:
            result.finished = True
            return False
        result.tokens.append(token)
        if self.keep_logits:
            result.logits.append(logits.to("cpu", copy=True))
        is_enough = prompt.is_enough is not None and prompt.is_enough(result.tokens)
        return not is_enough and len(result.tokens) < prompt.max_tokens

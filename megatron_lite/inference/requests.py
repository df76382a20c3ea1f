"""Scoring and generation requests, as plain data that can be sent to other ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from megatron_lite.inference.decoding import Decoder, Prompt
from megatron_lite.inference.predictor import Predictor
from megatron_lite.inference.sampling import Sampling
from megatron_lite.inference.scoring import score
from megatron_lite.inference.text import Codec


class GenerationRequest(NamedTuple):
    """For a continuation, up to the first of the texts in `until`."""

    tokens: list[int]
    max_tokens: int
    until: tuple[str, ...]
    sampling: Sampling


class ModelFailure(Exception):
    """Wraps a model error on its way through the harness, so that it is not reported as a task error."""


class Server:
    def __init__(self, predictor: Predictor, codec: Codec) -> None:
        self.predictor, self.codec = predictor, codec

    def answer(self, method: str, items: Sequence[Any]) -> list[Any]:
        """`score` maps ScoringRequests to scores, and `generate` maps GenerationRequests to texts."""
        return score(self.predictor, items) if method == "score" else self._generate(items)

    def _generate(self, requests: Sequence[GenerationRequest]) -> list[str]:
        texts, special = [""] * len(requests), set(self.codec.tokenizer.special_tokens.values())
        for sampling in dict.fromkeys(request.sampling for request in requests):
            alike = {index: request for index, request in enumerate(requests) if request.sampling == sampling}
            prompts = [
                Prompt(request.tokens, request.max_tokens, seed=index, is_enough=partial(self._has_ended, request))
                for index, request in alike.items()
            ]
            results = Decoder(self.predictor, sampling, self.codec.tokenizer.stop_ids)(prompts)
            for (index, request), result in zip(alike.items(), results, strict=True):
                # The harness's own backends stop at a special token that `until` names, and show none.
                text = self.codec.decode_after(request.tokens, [id_ for id_ in result.tokens if id_ not in special])
                texts[index] = text[: min((text.index(end) for end in request.until if end in text), default=None)]
        return texts

    def _has_ended(self, request: GenerationRequest, tokens: list[int]) -> bool:
        text = self.codec.decode_after(request.tokens, tokens)
        return any(end in text for end in request.until)

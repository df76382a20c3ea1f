"""A model with its tokenizer: text in, text out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from megatron_lite.config.inference import GenerationConfig
from megatron_lite.data import Tokenizer
from megatron_lite.inference.decoding import Continuation, Decoder, Prompt
from megatron_lite.inference.predictor import Predictor
from megatron_lite.inference.sampling import Sampling
from megatron_lite.model.initialization import derived_seed
from megatron_lite.utils.errors import UserError

_LEAD_TOKENS = 8
_HALF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Codec:
    """A tokenizer, used as it was in training."""

    tokenizer: Tokenizer
    prepend_bos: bool | None = None

    @property
    def bos_id(self) -> int | None:
        """If a text begins with one."""
        return self.tokenizer.bos_id if self.tokenizer.begins_with_bos(self.prepend_bos) else None

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"the text {text[:40]!a} is not valid UTF-8. Convert it") from None
        tokens, bos = self.tokenizer.encode_prompt(text), self.bos_id
        return [bos, *tokens] if bos is not None and tokens[:1] != [bos] else tokens

    def decode_after(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that `tokens` add. Decoded alone, they could lose a leading space."""
        lead = prompt[-_LEAD_TOKENS:]
        before, after = self.tokenizer.decode(lead), self.tokenizer.decode([*lead, *tokens])
        return after[len(before) :] if after.startswith(before) else self.tokenizer.decode(tokens)


class Sample(NamedTuple):
    text: str
    continuation: Continuation
    message: str | None
    seconds: float


def complete(
    predictor: Predictor,
    codec: Codec,
    texts: Sequence[str | list[int]],
    config: GenerationConfig,
    seed: int,
    show: Callable[[str], object] | None = None,
) -> list[Sample]:
    """Continue each text, or list of tokens. An empty text starts a new document.

    `show` gets a lone text's continuation as it grows.
    """
    began, shown = time.perf_counter(), 0

    def show_more(prompt: Sequence[int], tokens: list[int], is_last: bool = False) -> bool:
        nonlocal shown
        assert show is not None
        text = codec.decode_after(prompt, tokens)
        text = text if is_last else text.rstrip(_HALF_A_CHARACTER)
        show(text[shown:])
        shown = max(shown, len(text))
        return False

    prompts = []
    for number, text in enumerate(texts):
        tokens = (codec.encode(text) if isinstance(text, str) else text) or [codec.tokenizer.eod_id]
        room = config.maximum_tokens if predictor.is_unbounded else predictor.context_length - len(tokens)
        if room < 1:
            raise UserError(
                f"prompt {number + 1} has {len(tokens):,} tokens, and the model's context holds "
                f"{predictor.context_length:,}, the continuation included. Shorten it"
            )
        watch = partial(show_more, tokens) if show else None
        prompts.append(Prompt(tokens, min(room, config.maximum_tokens), derived_seed(seed, number), watch))

    sampling = Sampling(config.temperature, config.top_k, config.top_p)
    results = Decoder(predictor, sampling, codec.tokenizer.stop_ids, config.recompute, config.return_logits)(prompts)
    if show:
        show_more(prompts[0].tokens, results[0].tokens, is_last=True)

    samples, seconds = [], (time.perf_counter() - began) / max(1, len(prompts))
    for prompt, result in zip(prompts, results, strict=True):
        is_cut = not result.finished and prompt.max_tokens < config.maximum_tokens
        message = f"the sample ends where the model's context of {predictor.context_length:,} tokens is full"
        samples.append(
            Sample(codec.decode_after(prompt.tokens, result.tokens), result, message if is_cut else None, seconds)
        )
    return samples

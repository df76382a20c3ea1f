"""Our model as lm-evaluation-harness sees it. Importing this needs the `eval` extra."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from megatron_lite.data.chat.conversation import Conversation
from megatron_lite.data.chat.template import ChatTemplate
from megatron_lite.inference.requests import GenerationRequest, ModelFailure, Server
from megatron_lite.inference.sampling import Sampling
from megatron_lite.inference.scoring import Score, ScoringRequest
from megatron_lite.utils.errors import ConfigError

_GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
# Options of transformers and vLLM, with the value that switches each off.
_SWITCHED_OFF = {
    "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "n": 1, "best_of": 1, "repetition_penalty": 1,
    "presence_penalty": 0, "frequency_penalty": 0, "no_repeat_ngram_size": 0, "min_p": 0, "typical_p": 1,
    "min_length": 0, "min_new_tokens": 0, "min_tokens": 0, "top_k": -1, "skip_special_tokens": True,
}  # fmt: skip
_WITHOUT_EFFECT = {"use_cache", "pad_token_id", "length_penalty", "early_stopping"}  # the last two are for beams


class HarnessModel(TemplateLM):
    """Tokenises and truncates as the harness's Hugging Face backend does, so that scores can be compared."""

    def __init__(self, server: Server, chat: bool = False) -> None:
        super().__init__()
        self._server, self._codec = server, server.codec
        self.max_length = server.predictor.context_length
        self._template = ChatTemplate(self._codec.tokenizer) if chat else None
        if self._template:
            self._template.stop_at_turn_ends()

    @property
    def tokenizer_name(self) -> str:
        return self._codec.tokenizer.fingerprint

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without the prompt, the last message is the beginning of the answer."""
        assert self._template is not None
        conversation = self._template.control.disguise(Conversation(chat_history))
        return self._template.render(conversation, add_generation_prompt, unfinished=not add_generation_prompt)

    @property
    def eot_token_id(self) -> int:
        return self._codec.tokenizer.eod_id

    @property
    def prefix_token_id(self) -> int:
        bos = self._codec.tokenizer.bos_id
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        if self._template:  # which writes any BOS itself
            return self._template.control.tokenize(string).ids
        codec = self._codec
        return codec.tokenizer.encode_prompt(string) if add_special_tokens is False else codec.encode(string)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **options: Any) -> list[Score]:
        scoring = []
        for _, context, continuation in requests:
            room = self.max_length + 1 - len(continuation)
            if room < 1:
                raise ConfigError(
                    f"a task's answer has {len(continuation):,} tokens, and the model's context holds "
                    f"{self.max_length:,}. This model cannot take that task"
                )
            scoring.append(ScoringRequest(context[-room:] or [self.prefix_token_id], continuation))
        return self._ask("score", scoring)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [self._codec.encode(request.args[0]) for request in requests]
        windows = [list(get_rolling_token_windows(text, self.prefix_token_id, self.max_length, 1)) for text in texts]
        scores = iter(
            self._ask("score", [ScoringRequest(*make_disjoint_window(each)) for text in windows for each in text])
        )
        return [sum(next(scores).log_likelihood for _ in text) for text in windows]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        return self._ask("generate", [self._request(*request.args) for request in requests])

    def _request(self, context: str, given: dict[str, Any]) -> GenerationRequest:
        options = generation_options(given, self.max_length)
        room = self.max_length - options["max_gen_toks"]
        sampling = Sampling()
        if options["do_sample"]:
            sampling = Sampling(options.get("temperature") or 1.0, options.get("top_k", 0), options.get("top_p", 0.0))
        tokens = self.tok_encode(context)[-room:] or [self.prefix_token_id]
        return GenerationRequest(tokens, options["max_gen_toks"], tuple(filter(None, options["until"])), sampling)

    def _ask(self, method: str, items: Sequence[Any]) -> list[Any]:
        try:
            return self._server.answer(method, items)
        except Exception as error:
            raise ModelFailure(error) from error


def generation_options(given: dict[str, Any], context_length: int) -> dict[str, Any]:
    options = normalize_gen_kwargs(
        {key: value for key, value in given.items() if value not in (None, _SWITCHED_OFF.get(key))}
    )
    if unknown := sorted(set(options) - _GENERATION_KEYS - _WITHOUT_EFFECT):
        key = unknown[0]
        raise ConfigError(
            f"a task's generation_kwargs has {key}: {options[key]}, which is not supported. "
            f"Set it to {_SWITCHED_OFF.get(key, 'null')} in eval_task_options"
        )
    if not 0 < options["max_gen_toks"] < context_length:
        raise ConfigError(
            f"a task asks for {options['max_gen_toks']} new tokens, and the model's context holds "
            f"{context_length:,}. Set its generation_kwargs.max_gen_toks in eval_task_options"
        )
    return options

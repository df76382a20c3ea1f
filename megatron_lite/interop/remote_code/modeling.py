"""The model as transformers sees it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast, SequenceClassifierOutputWithPast
from transformers.utils.versions import require_version

from megatron_lite.config.layers.spec import LayerSpec, SublayerSpec
from megatron_lite.interop.remote_code.stand_ins import KernelSelector, Keys
from megatron_lite.kernels.operations import OPERATIONS
from megatron_lite.model import Build, Context, DecodingCache, LanguageModel
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.model.positions import absolute_positions

# Newer releases of transformers have renamed `past_key_values`.
CACHE = "cache" if "cache" in {each.name for each in fields(CausalLMOutputWithPast)} else "past_key_values"


class MegatronLiteConfig(PretrainedConfig):
    """The layers are built from `resolved`, in `config.json`. The usual keys beside it only describe them."""

    model_type = "megatron_lite"
    keys_to_ignore_at_inference = [CACHE]  # noqa: RUF012


@dataclass
class MegatronLiteCache(DecodingCache):
    is_compileable = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for state in self.states.values():
            state.update({name: values[beam_idx.to(values.device)] for name, values in state.items()})


class MegatronLiteForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = MegatronLiteConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _is_stateful = True  # a recurrent state cannot be rolled back, as assisted generation would need
    _no_split_modules = ("DecoderLayer",)

    def __init__(self, config: MegatronLiteConfig) -> None:
        require_version("transformers>=5.0", "Release 4 loads weights in another way")
        super().__init__(config)
        with torch.device("cpu"):  # transformers builds on the meta device, where tables would have no values
            self.model = LanguageModel(_build(config))
        self.gradient_checkpointing = False
        self._keep_in_fp32_modules_strict = [name for name, spec in self.model.specs.items() if spec.fp32]
        if config.tie_word_embeddings:
            self._tied_weights_keys = {"model.head.weight": "model.embedding.weight"}
        for module in self.model.modules():
            _allocate(module)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: MegatronLiteCache | None = None,
        past_key_values: MegatronLiteCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """A pass that uses a cache has no gradients, since it updates the recurrent states in place."""
        if input_ids is None or kwargs.get("inputs_embeds") is not None or kwargs.get("output_attentions"):
            raise ValueError("this model needs input_ids, and supports neither inputs_embeds nor output_attentions")
        if len(places := {*getattr(self, "hf_device_map", {}).values()}) > 1 or "disk" in places:
            raise ValueError("this model must be on one device, without offloading. Give device_map that device")
        if (cache := _given(cache, past_key_values)) is None and labels is None:
            cache = MegatronLiteCache() if (not torch.is_grad_enabled() if use_cache is None else use_cache) else None
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        model, (batch, length) = self.model, input_ids.shape
        assert model.head is not None
        vars(model.layout)["checkpoint_activations"] = self.gradient_checkpointing and self.training
        past = 0 if cache is None else cache.length
        context = Context((batch, length), _documents(input_ids, attention_mask, position_ids, past))

        hidden: list[Tensor] = []
        with ExitStack() as hooks, torch.set_grad_enabled(torch.is_grad_enabled() and cache is None):
            for layer in model.layers[:-2] if output_hidden_states else ():
                hooks.enter_context(layer.register_forward_hook(lambda layer, inputs, x: hidden.append(x)))
            x = model.transform(input_ids, context, cache)
            if output_hidden_states:  # as in transformers' own models, the last has passed the final norm
                hidden.append(model.head.norm(x))
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            x = x.unflatten(0, context.shape)[:, kept]
            logits = model.head(x.flatten(0, 1), context).unflatten(0, x.shape[:2])

        output = CausalLMOutputWithPast(
            loss=None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs),
            logits=logits,
            hidden_states=tuple(each.unflatten(0, context.shape) for each in hidden) or None,
            **{CACHE: cache},
        )
        return output.to_tuple() if return_dict is False else output

    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        """Only the tokens that the cache has not seen."""
        cache = _given(kwargs.get("cache"), kwargs.get("past_key_values"))
        mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
        new = (input_ids if mask is None else mask).shape[1] - (0 if cache is None else cache.length)
        if new < 1:
            raise ValueError("the cache has seen the whole prompt already. Give the prompt with at least one new token")
        passed_on = ("use_cache", "logits_to_keep", "output_hidden_states", "output_attentions", "inputs_embeds")
        return {key: kwargs[key] for key in passed_on if key in kwargs} | {
            "input_ids": input_ids[:, -new:],
            "attention_mask": mask,
            "position_ids": None if positions is None else positions[:, -new:],
            CACHE: cache,
        }

    def get_input_embeddings(self) -> nn.Module | None:
        return self.model.embedding

    def get_output_embeddings(self) -> nn.Module | None:
        return self.model.head

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(f"this model's vocabulary is fixed, at {self.config.vocab_size:,} rows")

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """transformers calls this for whatever it has not loaded, which includes the tables."""
        for name, draw in vars(module).get("initial", {}).items():
            tensor = getattr(module, name)
            if not tensor.is_meta and not getattr(tensor, "_is_hf_initialized", False):
                tensor.copy_(draw())


class MegatronLiteForSequenceClassification(MegatronLiteForCausalLM):
    """For a model with a score head, such as a reward model."""

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **kwargs: Any
    ) -> Any:
        """The logits are the scores of each row's last token. Without a mask, `pad_token_id` marks the padding."""
        head, pad = self.model.head, self.config.pad_token_id
        assert head is not None and head.score is not None
        context = Context((len(input_ids), input_ids.shape[1]), _documents(input_ids, attention_mask, None, 0))
        vars(self.model.layout)["checkpoint_activations"] = self.gradient_checkpointing and self.training
        x = self.model.transform(input_ids, context).unflatten(0, context.shape)
        is_text = input_ids != (-1 if pad is None else pad) if attention_mask is None else attention_mask.bool()
        last = (is_text * context.positions(x.device)).argmax(1)
        logits = head.score(head.norm(x[torch.arange(len(x), device=x.device), last]))
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        output = SequenceClassifierOutputWithPast(loss=loss, logits=logits)
        return output.to_tuple() if kwargs.get("return_dict") is False else output

    @classmethod
    def can_generate(cls) -> bool:
        return False


def _build(config: MegatronLiteConfig) -> Build[Any]:
    resolved = Keys.of(config.resolved)
    model = resolved.model
    built = {"vocab_size": model.vocab_size, "hidden_size": model.hidden_size, "num_hidden_layers": model.num_layers}
    for key, value in (built | {"tie_word_embeddings": not model.no_weight_tying}).items():
        if getattr(config, key) != value:
            raise ValueError(f"{key} cannot be changed: this model was exported with {value}")
    kinds = [
        LayerSpec(*(half and SublayerSpec(half.name, half.config, "", frozenset()) for half in (kind.mixer, kind.ffn)))
        for kind in resolved.layer_kinds
    ]
    model.layers = [kinds[index] for index in resolved.layers]
    kernels: Any = KernelSelector(OPERATIONS)  # type: ignore[arg-type]
    return Build(model, kernels, resolved.kernels, resolved.layout, fusion=False)


def _allocate(module: nn.Module) -> None:
    """Give a module's declared parameters their shapes, on the device and in the dtype that transformers has set."""
    initial: dict[str, Callable[[], Tensor]] = {name: each.clone for name, each in module.named_buffers(recurse=False)}
    for name, declared in list(module.named_parameters(recurse=False)):
        spec = vars(declared)["spec"]
        values = torch.empty(spec.shape, dtype=torch.float32 if spec.fp32 else None)
        delattr(module, name)
        setattr(module, name, nn.Buffer(values) if spec.is_buffer else nn.Parameter(values))
        initial[name] = partial(_drawn, spec)
    vars(module)["initial"] = initial


def _drawn(spec: ParameterSpec) -> Tensor:
    spec.init(values := torch.empty(spec.shape, dtype=torch.float32, device="cpu"), torch.default_generator)
    return values


def _given(cache: Any, past_key_values: Any) -> MegatronLiteCache | None:
    cache = past_key_values if cache is None else cache
    if cache is not None and not isinstance(cache, MegatronLiteCache):
        raise TypeError(f"this model cannot use a {type(cache).__name__}. Pass no cache, or one that it has returned")
    return cache


def _documents(tokens: Tensor, mask: Tensor | None, positions: Tensor | None, past: int) -> Tensor | None:
    """[batch, past + length]. Padding is a document of its own, and in a packed row each position 0 begins one."""
    (batch, length), documents = tokens.shape, None
    if mask is not None:
        if mask.shape != (batch, past + length):
            raise ValueError(f"attention_mask must have shape {(batch, past + length)}, not {tuple(mask.shape)}")
        documents = mask.bool().int()
        if (documents[:, 0] + (documents.diff() > 0).sum(1) > 1).any():
            raise ValueError("attention_mask has a gap, which a recurrence cannot skip. To generate, pad on the left")
        documents = None if documents.all() else documents
    if positions is not None:
        if documents is None and not past and (positions[:, 1:] == 0).any():
            documents = (positions == 0).cumsum(1).int().expand(batch, -1)
        differs = positions != absolute_positions(Context((batch, length), documents, past=past), tokens.device)
        if (differs if mask is None else differs & mask[:, past:].bool()).any():
            raise ValueError("position_ids must count each document's tokens from 0, without the padding")
    return documents

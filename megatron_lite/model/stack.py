"""The whole model, or one pipeline stage of it: the embedding, the layers and the head."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatron_lite.config.layers.spec import LayerSpec
from megatron_lite.config.model import ModelConfig
from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.model.activation_checkpointing import checkpointed
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context, DecodingCache
from megatron_lite.model.initialization import derived_seed, initial_values
from megatron_lite.model.layer import build_layer
from megatron_lite.model.mup import with_mup
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.model.vocabulary import Embedding, Head
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice

TIED_WEIGHT = "embedding.weight"
SCORE_WEIGHT = "head.score.weight"
_INPUTS = "layer inputs"


class LanguageModel(nn.Module):
    """Building declares the parameters and costs no memory. `allocate` gives them storage, and `fill` values."""

    def __init__(self, build: Build[ModelConfig], depths: range | None = None) -> None:
        super().__init__()
        config = self.config = build.config
        self.layout, self.tp = build.layout, build.tp
        self.axes = {"tp": build.tp.group, "ep": build.ep.group}
        """The mesh axes along which parameters are split."""
        depths = range(config.num_layers) if depths is None else depths

        self.embedding = Embedding(build) if depths.start == 0 else None
        self.blocks = nn.ModuleDict(
            {str(depth): build_layer(replace(build, depth=depth), config.layers[depth]) for depth in depths}
        )
        self.head = Head(build) if depths.stop == config.num_layers else None
        if self.embedding and self.head and not config.no_weight_tying:
            self.head.weight = self.embedding.weight

        self.weights = dict(self.named_parameters())
        """The parameters by their logical names, which are the same in every layout."""
        if self.holds_tied_copy:
            self.weights[TIED_WEIGHT] = self.weights.pop("head.weight")
        self.on_progress: Callable[[float], None] | None = None
        """Told of each further fraction of a forward and backward pass."""
        self.specs: dict[str, ParameterSpec] = {name: vars(weight)["spec"] for name, weight in self.weights.items()}
        if config.width_multiplier != 1:
            self.specs = with_mup(self.specs, LanguageModel(Build(config.at_base_width()), depths).specs)
            for name, weight in self.weights.items():
                vars(weight)["spec"] = self.specs[name]

    @property
    def holds_tied_copy(self) -> bool:
        """Whether the head's matrix is a copy of an embedding that lives on another stage."""
        return self.head is not None and self.embedding is None and not self.config.no_weight_tying

    @property
    def layers(self) -> list[Any]:
        return [layer for layer in (self.embedding, *self.blocks.values(), self.head) if layer is not None]

    @property
    def parameter_count(self) -> int:
        return sum(spec.sharding.numel for spec in self.specs.values() if not spec.is_buffer)

    @property
    def active_parameter_count(self) -> int:
        """Without the experts that a token does not go to. The whole embedding counts."""
        return sum(round(spec.sharding.numel * spec.active_share) for spec in self.specs.values() if not spec.is_buffer)

    def forward(self, tokens: Tensor, documents: Tensor | None = None, cache: DecodingCache | None = None) -> Tensor:
        """Token ids [batch, length] to logits [batch, length, vocabulary].

        With a `cache`, the tokens continue those that it has seen, and `documents` covers both.
        """
        assert self.head is not None
        context = Context((len(tokens), tokens.shape[1]), documents)
        return self.head(self.transform(tokens, context, cache), context).unflatten(0, tokens.shape)

    def transform(self, x: Tensor, context: Context, cache: DecodingCache | None = None) -> Tensor:
        """Everything before the head. On the first stage `x` is token ids, and on others the residual stream."""
        if cache is not None:
            context = cache.admit(context, x.device)
        if x.is_cuda and context.documents is not None and context.packing is None and not context.past:
            context = replace(
                context, packing=PackedSequences.of(context.documents)
            )  # one wait for the GPU, not one a layer
        if self.embedding is not None:
            x = self.embedding(x, context.for_layer(-1))
            if self.training and torch.is_grad_enabled() and not x.requires_grad:
                x.requires_grad_()  # even if frozen: ZeRO-3 and the pipeline end a backward pass at this gradient
        depths, together = list(self.blocks), self.layout.checkpoint_num_layers
        recompute = self.layout.checkpoint_activations and torch.is_grad_enabled()
        for first in range(0, len(depths), together):
            run = partial(self._run_layers, depths[first : first + together], context, cache)
            x = checkpointed(run, x, self.layout, self.tp) if recompute else run(x)
            if self.on_progress is not None and x.requires_grad:
                _report_progress(self.on_progress, x, min(together, len(depths) - first) / len(depths))
        return x

    def _run_layers(self, depths: list[str], context: Context, cache: DecodingCache | None, x: Tensor) -> Tensor:
        for depth in depths:
            layer, spec, own = self.blocks[depth], self.config.layers[int(depth)], context.for_layer(int(depth), cache)
            if own.seed is not None:
                self._seed_global_generator(int(own.seed), spec, x.device)
            x = layer(x, own) if cache is None or spec.mixer is None else decode(layer, spec.name, x, own)
            if context.auxiliary is not None:
                x = context.auxiliary.collect(x, own.terms, int(depth), self.tp)
            if self.training:  # a recomputation writes the same keys, so nothing is counted twice
                context.statistics.update(self.statistics_by_buffer(f"blocks.{depth}", own))
        return x

    def statistics_by_buffer(self, layer: str, context: Context) -> dict[str, Tensor]:
        """What the layer of that name has added to its context, under its buffers' logical names."""
        named = {}
        for buffer, values in context.statistics.items():
            own = [name for name, spec in self.specs.items() if spec.is_buffer and name.startswith(f"{layer}.")]
            if len(matches := [name for name in own if name.endswith(f".{buffer}")]) != 1:
                raise ConfigError(
                    f"add_statistics('{buffer}') must name one buffer of {layer} from declare_buffer, "
                    f"by the end of its path. That layer has: {', '.join(own) or 'none'}"
                )
            named[matches[0]] = values
        return named

    @torch.no_grad()
    def update_buffers(self, statistics: dict[str, Tensor]) -> None:
        """Once for each optimizer step, with the sums over its global batch."""
        for name, spec in self.specs.items():
            if spec.update is not None:
                spec.update(self.weights[name], statistics[name].float())

    def plain_buffers(self) -> dict[str, Tensor]:
        """The persistent ones that a user's layer has made with `register_buffer`."""
        buffers = dict(self.named_buffers())
        return {name: buffers[name] for name in self.state_dict(keep_vars=True) if name in buffers}

    def _seed_global_generator(self, seed: int, spec: LayerSpec, device: torch.device) -> None:
        """Attention kernels draw their dropout from it, and a user's layer may draw anything.

        Ranks that compute the same values must draw the same numbers, or their residual streams would drift apart.
        """
        differs = self.tp.sequence_parallel or any(each.config.has_sharded_dropout for each in spec.sublayers)
        seed = derived_seed(seed, self.tp.rank if differs else 0)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def allocate(self, device: torch.device, dtype: torch.dtype, part: nn.Module | None = None) -> None:
        """Give zeroed storage to all parameters, or to those of one part, unless they have some."""
        (part or self).to(device)
        for weight in (part or self).parameters():
            self.allocate_parameter(weight, device, dtype)

    def allocate_parameter(self, weight: nn.Parameter, device: torch.device, dtype: torch.dtype) -> None:
        if (spec := vars(weight).pop("spec", None)) is not None:
            shape = spec.local_shape(self.axes)
            weight.data = torch.zeros(shape, dtype=torch.float32 if spec.fp32 else dtype, device=device)

    @torch.no_grad()
    def fill(self, logical_tensor: Callable[[str], Tensor]) -> None:
        """Set every parameter from its whole, unsplit value, and each plain buffer for which there is no KeyError."""
        for name, buffer in self.plain_buffers().items():
            with suppress(KeyError):
                buffer.copy_(logical_tensor(name).view(buffer.shape))
        for name, weight in self.weights.items():
            values = logical_tensor(name)
            for shard in self.specs[name].shards(weight.view(-1), self.axes):
                shard.data.copy_(values[shard.slices])

    def initial_values(self, name: str, seed: int) -> Tensor:
        spec = self.specs[name]
        return initial_values(spec.seeded_as or name, spec.sharding.shape, spec.init, seed)


def decode(layer: nn.Module, name: str, x: Tensor, context: Context) -> Tensor:
    """A mixer that keeps no decoding state is run on all its inputs so far, which the cache then holds for it."""
    assert context.state is not None
    if _INPUTS not in context.state:
        y = layer(x, context)
        if not context.state:
            notice(f"'{name}' keeps no decoding state, so those layers run on the whole text for each new token")
            context.remember(_INPUTS, x.unflatten(0, context.shape))
        return y
    inputs = context.remember(_INPUTS, x.unflatten(0, context.shape))
    shape = (len(inputs), inputs.shape[1])
    outputs = layer(inputs.flatten(0, 1), replace(context, shape=shape, past=0, state=None))
    return outputs.unflatten(0, shape)[:, context.past :].flatten(0, 1)


def _report_progress(report: Callable[[float], None], output: Tensor, share: float) -> None:
    report(share / 3)
    output.register_hook(lambda gradient: report(2 * share / 3))

"""The model's keys: its vocabulary and its list of layers. Each mixer and FFN type adds its own, from `layers/`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, create_model, field_validator, model_validator

from megatron_lite.config.conditions import OnlyIf, asks_for_something, inert_keys, unmet_condition
from megatron_lite.config.layers import registry
from megatron_lite.config.layers.embedding import EmbeddingKeys
from megatron_lite.config.layers.patterns import Entry, entry_list, keys_of
from megatron_lite.config.layers.shared import SAME_FUNCTION, SharedKeys
from megatron_lite.config.layers.spec import LayerSpec, SublayerSpec, layer_spec
from megatron_lite.config.layers.sublayer import MixerConfig, SublayerConfig
from megatron_lite.config.section import ONE_OR_MANY, KeyProblem, Positive
from megatron_lite.config.spelling import nearest_key

_WITH_BOTH_HALVES = OnlyIf(
    lambda keys: any(layer.mixer and layer.ffn for layer in keys.layer_kinds), "no layer has both a mixer and an FFN"
)
_NOISE = ("dropout", "jitter_eps")


class ModelConfig(EmbeddingKeys):
    """Make one with `from_keys`, which also takes the keys of every layer type."""

    attention_config: tuple[Entry, ...] = Field(default=(), validate_default=True)
    """Each layer's mixer: `global` or `flash` (the same attention; `flash` prefers flash-attn), `mla`, `mamba`,
    `mamba2`, `mamba3`, `gated_deltanet` or `none`. Give one name per layer, or `[pattern, repeats]` pairs such as
    `[[[mamba, flash], 6]]`, where `all` as the count fills the model. In place of a name, `{type: NAME, KEY: VALUE}`
    sets keys for that layer alone. By default every mixer is `global`."""

    ffn_config: tuple[Entry, ...] = ()
    """Each layer's FFN, `mlp`, `moe` or `none`, written as `attention_config` is. By default an MLP follows every mixer
    but Mamba, and `moe_num_experts` turns those MLPs into experts."""

    moe_expert_interval: Annotated[
        Positive,
        SAME_FUNCTION,
        OnlyIf(lambda keys: keys.expert_counts and not keys.ffn_config, "moe_num_experts turns no MLP into experts"),
    ] = 1
    """Without `ffn_config`: only the layers whose index, from 0, is a multiple of this get experts."""

    gpt_j_residual: Annotated[bool, _WITH_BOTH_HALVES] = False
    """Run the mixer and the FFN in parallel on the layer's input."""

    gpt_j_tied: Annotated[
        bool, _WITH_BOTH_HALVES, OnlyIf(lambda keys: keys.gpt_j_residual, "gpt_j_residual is off")
    ] = False
    """With `gpt_j_residual`, feed both from one norm."""

    reinitialize: Annotated[tuple[str, ...], ONE_OR_MANY, SAME_FUNCTION] = ()
    """With `finetune`: patterns, such as `*.mlp.*`, of the parameters to reinitialise instead of loading them."""

    @staticmethod
    def with_layer_keys() -> type["ModelConfig"]:
        """This class with a field for each key of each type that is registered now."""
        return _with_keys_of(tuple(config for _, config in registry.sublayer_types()))

    @staticmethod
    def from_keys(keys: Mapping[str, Any]) -> "ModelConfig":
        return ModelConfig.with_layer_keys()(**keys)

    @staticmethod
    def from_resolved(keys: Mapping[str, Any]) -> "ModelConfig":
        """The model in a whole config, such as a checkpoint's."""
        fields = ModelConfig.with_layer_keys().model_fields
        return ModelConfig.from_keys({key: value for key, value in keys.items() if key in fields})

    def with_keys(self, **keys: Any) -> "ModelConfig":
        return self.from_keys(self._given() | keys)

    def keys_for_layers(self, depths: list[int]) -> dict[str, Any]:
        """The keys that make a model of just those layers."""
        lists = {key: getattr(self, key) for key in ("attention_config", "ffn_config") if getattr(self, key)}
        keys: dict[str, Any] = {"num_layers": len(depths)}
        if self.moe_expert_interval > 1 and not self.ffn_config:
            lists["ffn_config"] = [layer.ffn.name if layer.ffn else registry.NONE for layer in self.layers]
            keys["moe_expert_interval"] = 1
        kept = self._with_layers([self.layers[depth] for depth in depths])
        # A key that only the other layers read may be refused without them.
        unread = (key for key in self.model_fields_set if (why := kept._why_inert(key)) and why.refuse)
        keys |= {key: self.default_of(key) for key in unread}
        return keys | {key: [each[depth] for depth in depths] for key, each in lists.items()}

    def before_upcycling(self, depths: list[int]) -> tuple[Self, list[str]]:
        """With the FFN that its experts are copies of in each of those layers, and what each says of the outcome."""
        layers, outcomes = list(self.layers), []
        for depth in depths:
            experts: Any = layers[depth].ffn
            name, config, outcome = experts.config.upcycled_from()
            layers[depth] = layers[depth]._replace(ffn=replace(experts, name=name, config=config))
            outcomes.append(outcome)
        return self._with_layers(layers), list(dict.fromkeys(outcomes))

    def at_base_width(self) -> Self:
        def narrowed(half: Any) -> Any:
            return half and replace(half, config=half.config.at_base_width())

        kinds = {id(layer): LayerSpec(*map(narrowed, layer)) for layer in self.layer_kinds}
        return super().at_base_width()._with_layers([kinds[id(layer)] for layer in self.layers])

    def keys_in_layers(self, keys_for: Callable[[SublayerConfig], Mapping[str, Any]]) -> dict[str, Any]:
        """The two lists of layers, with what `keys_for` gives for each mixer and FFN written into its entry."""

        def entry(half: SublayerSpec[SublayerConfig] | None) -> Entry:
            if half is None or half.config.is_whole_layer:
                return half.name if half else registry.NONE
            return {"type": half.name, **half.config.model_dump(include={*half.own_keys}), **keys_for(half.config)}

        mixers, ffns = ([entry(half) for half in halves] for halves in zip(*self.layers, strict=True))
        return {"attention_config": mixers, "ffn_config": ffns, "moe_expert_interval": 1}

    def keys_without_dropout(self) -> dict[str, Any]:
        """The keys that turn every dropout off, if there is any. A dropout is a key whose name ends so, or jitter."""
        parts = (self, *(each.config for each in self.sublayers))
        off = {key: 0.0 for part in parts for key, value in part if key.endswith(_NOISE) and value}
        lists = {
            key: [
                entry if isinstance(entry, str) else entry | {each: 0.0 for each in off if each in entry}
                for entry in value
            ]
            for key, value in self
            if key in ("attention_config", "ffn_config")
        }
        return off and off | lists

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        """Layers with equal entries are one object."""
        specs: dict[str, LayerSpec] = {}
        entries = list(zip(self.attention_config, self.ffn_config or [None] * self.num_layers, strict=True))
        kinds = [repr((pair, depth % self.moe_expert_interval == 0)) for depth, pair in enumerate(entries)]
        for depth, (mixer, ffn) in enumerate(entries):
            if kinds[depth] not in specs:
                spec = layer_spec(depth, mixer, ffn, self._given())
                specs[kinds[depth]] = next((each for each in specs.values() if each == spec), spec)
        return tuple(specs[kind] for kind in kinds)

    def first_like(self, depth: int) -> int:
        """The depth of the first layer with the same types and keys."""
        return self.layers.index(self.layers[depth])

    @property
    def layer_kinds(self) -> list[LayerSpec]:
        """Each different layer once."""
        return list({id(layer): layer for layer in self.layers}.values())

    @property
    def sublayers(self) -> list[SublayerSpec[SublayerConfig]]:
        """The sublayers of each distinct layer."""
        return [sublayer for layer in self.layer_kinds for sublayer in layer.sublayers]

    @property
    def mixers(self) -> list[SublayerSpec[MixerConfig]]:
        return [layer.mixer for layer in self.layer_kinds if layer.mixer]

    @property
    def expert_counts(self) -> list[int]:
        """The routed experts of each distinct layer that has some."""
        return [each.expert_count for each in self.sublayers if each.expert_count]

    @property
    def vocab_size(self) -> int:
        assert self.padded_vocab_size is not None, "the vocabulary size comes from the tokenizer, which is not read yet"
        return self.padded_vocab_size

    @property
    def shares_norm(self) -> bool:
        return self.gpt_j_residual and self.gpt_j_tied

    @property
    def reads_pos_emb(self) -> bool:
        return self.pos_emb not in ("rotary", "alibi")

    @property
    def registered_types(self) -> set[str]:
        """The names of the layers' types that are not built in."""
        return {each.name for each in self.sublayers} - registry.BUILT_IN

    @property
    def has_unbounded_context(self) -> bool:
        return not self.has_absolute_positions and all(mixer.config.is_recurrent for mixer in self.mixers)

    def function(self) -> dict[str, Any]:
        """Only keys with an effect are in it. One whose value differs between layers has a list of the values."""
        # A whole layer of the user's may read any key.
        reads_all = any(mixer.config.is_whole_layer for mixer in self.mixers)
        own = self._function_of(type(self).model_fields if reads_all else self._keys_in_effect(ModelConfig))
        own["attention_config"], own["ffn_config"] = (
            [(each.config.same_function_as or each.name) if each else registry.NONE for each in halves]
            for halves in zip(*self.layers, strict=True)
        )
        if self.pos_emb != "learned":
            del own["max_position_embeddings"]
        if not (self.has_absolute_positions or reads_all):
            own.pop("pos_emb", None)
        by_kind = {id(sublayer): sublayer.config.function() for sublayer in self.sublayers}
        parts = [own, *(by_kind[id(sublayer)] for layer in self.layers for sublayer in layer.sublayers)]
        keys = dict.fromkeys(key for part in (own, *by_kind.values()) for key in part)
        values = {key: [part[key] for part in parts if key in part] for key in keys}
        return {key: each[0] if each.count(each[0]) == len(each) else each for key, each in values.items()}

    def inert_keys(self) -> Iterator[tuple[str, str]]:
        """Each key that was set and that neither the embedding, the head nor any layer reads, with the reason."""
        for key, value in self:
            if not asks_for_something(self, key):
                continue
            if condition := self._why_inert(key):
                yield key, condition.otherwise
            elif hasattr(value, "model_fields_set"):
                yield from ((f"{key}.{inner}", why) for inner, why in inert_keys(value))
        for sublayer in self.sublayers:
            for key in sorted(sublayer.own_keys):
                if asks_for_something(sublayer.config, key) and (condition := sublayer.unmet_condition(key)):
                    yield f"{key} in {sublayer.list_key}", condition.otherwise

    def _why_inert(self, key: str) -> OnlyIf | None:
        declaring = [sublayer for sublayer in self.sublayers if sublayer.declares(key)]
        conditions = [each.unmet_condition(key) for each in declaring if key not in each.own_keys]
        if key in ModelConfig.model_fields:
            conditions.append(unmet_condition(self, key))
        if None in conditions:
            return None
        if conditions:
            return conditions[0]
        absent = f"no layer is {' or '.join(registry.types_that_read(key))}"
        return OnlyIf(bool, "each layer that reads it sets its own" if declaring else absent)

    def _with_layers(self, layers: list[LayerSpec]) -> Self:
        """Only to ask about: its keys are as before, and are not checked again."""
        changed = self.model_copy()
        vars(changed)["layers"] = tuple(layers)
        return changed

    def _given(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.model_fields_set} | {"attention_config": self.attention_config}

    @field_validator("attention_config", "ffn_config", mode="before")
    @classmethod
    def _expand_patterns(cls, value: Any, info: ValidationInfo) -> Any:
        if (layers := info.data.get("num_layers")) is None:  # which is reported by its own key
            return ()
        if info.field_name == "attention_config":
            value = registry.DEFAULT_MIXER if value == () else value
            return entry_list(value, layers, "attention_config", [*registry.MIXER_TYPES, registry.NONE])
        return (
            () if value in ((), []) else entry_list(value, layers, "ffn_config", [*registry.FFN_TYPES, registry.NONE])
        )

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if self.pos_emb == "sinusoidal" and self.hidden_size % 2:
            raise KeyProblem("sinusoidal positions need an even hidden_size", "pos_emb", "hidden_size")
        for entry in self.attention_config:
            own = str(keys_of(entry).get("pos_emb")).lower()
            if own in ("learned", "sinusoidal") and own != self.pos_emb:
                raise KeyProblem(f"{own} positions are the embedding's; set pos_emb at the top", "attention_config")
        for layer in self.layer_kinds if self.shares_norm else ():
            if layer.mixer and layer.ffn and any(each.config.norm_placement != "before" for each in layer.sublayers):
                raise KeyProblem("one norm can feed both only from before them", "gpt_j_tied", "norm_placement")
        if self.moe_expert_interval > 1 and self.ffn_config and self.expert_counts:
            raise KeyProblem("both say which layers have experts; keep one", "moe_expert_interval", "ffn_config")
        for key in self.model_fields_set:
            if asks_for_something(self, key) and (condition := self._why_inert(key)) and condition.refuse:
                raise KeyProblem(condition.otherwise, key)
        return self

    @model_validator(mode="after")
    def _check_mup(self) -> Self:
        if self.use_mup and self.mup_base_hidden_size is None:
            raise KeyProblem(
                f"set mup_base_hidden_size to the width that you tune on, which for this model is {self.hidden_size}. "
                "It takes the place of GPT-NeoX's base_shapes_file",
                "use_mup",
            )
        sizes = {key for key, value in self if value is None or type(value) is int} - ModelConfig.model_fields.keys()
        parts: list[SharedKeys] = [self, *(each.config for each in self.sublayers)]
        for part in parts:
            if odd := [key for key in part.mup_width_keys or () if key not in sizes]:
                nearest = nearest_key(odd[0], sizes)
                advice = f"Did you mean '{nearest}'?" if nearest else "Name keys such as ffn_hidden_size"
                raise KeyProblem(f"'{odd[0]}' is not a size of a mixer or an FFN. {advice}", "mup_width_keys")
        return self


@cache
def _with_keys_of(types: tuple[type[SublayerConfig], ...]) -> type[ModelConfig]:
    fields: dict[str, Any] = {
        # Whether a type lacks a key that it needs shows only when a layer has that type.
        key: (Any, Field(None, description=field.description)) if field.is_required() else (field.annotation, field)
        for key, field in registry.fields_of(types).items()
        if key not in ModelConfig.model_fields
    }
    return create_model("ModelConfig", __base__=ModelConfig, __module__=__name__, **fields)

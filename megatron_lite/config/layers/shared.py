"""The keys that every part of the model reads: its size, its norm, its initial values and muP."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from megatron_lite.config.conditions import OnlyIf, unmet_condition
from megatron_lite.config.section import ONE_OR_MANY, Positive, Section

MAX_LAYERS = 10_000
GATED_ACTIVATIONS = ("swiglu", "geglu", "reglu", "glu", "bilinear")


class _SameFunction:
    def __repr__(self) -> str:
        return "SAME_FUNCTION"


SAME_FUNCTION = _SameFunction()
"""Goes into the `Annotated` of a key that a resumed run may change: the same weights still mean the same model."""


def _refuse_relative_positions(value: Any) -> Any:
    if value == "rpe":
        raise ValueError("T5's relative positions (rpe) are not supported. Any other kind gives another model")
    return value


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _for_norm(*kinds: str) -> OnlyIf:
    return OnlyIf(lambda keys: not keys.norms.isdisjoint(kinds), f"no norm is a {kinds[0]}")


def _for_init(otherwise: str, *methods: str) -> OnlyIf:
    return OnlyIf(lambda keys: {keys.init_method, keys.output_layer_init_method} & {*methods}, otherwise)


InitMethod = Literal[
    "normal",
    "scaled_normal",
    "single_residual_scaled_normal",
    "small_init",
    "wang_init",
    "xavier_uniform",
    "xavier_normal",
    "orthogonal",
    "scaled_orthogonal",
    "fan_in_normal",
    "depth_scaled_fan_in_normal",
]
_WITH_STD = ("normal", "scaled_normal", "single_residual_scaled_normal")
_NORMAL = (*_WITH_STD, "small_init", "wang_init", "xavier_normal", "fan_in_normal", "depth_scaled_fan_in_normal")

_HAS_GAIN = OnlyIf(lambda keys: keys.norm != "non_parametric_layernorm", "the norm has no gain")
WITH_MUP = OnlyIf(lambda keys: keys.use_mup, "use_mup is off")

AboveZero = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]


class SharedKeys(Section):
    num_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    """The number of layers."""

    hidden_size: Positive
    """The width of the residual stream."""

    norm: Literal["layernorm", "rmsnorm", "scalenorm", "non_parametric_layernorm"] = "layernorm"
    """The norm of each mixer and FFN, and the one before the head."""

    use_bias_in_norms: Annotated[bool, _for_norm("layernorm")] = True
    """Whether `layernorm` has a bias. Without it the norm is gain-only."""

    zero_centered_norm: Annotated[bool, _HAS_GAIN] = False
    """`norm` multiplies by 1 + w, where w starts at 0, as in Qwen3-Next. Any weight decay pulls its gain towards 1."""

    layernorm_epsilon: Annotated[AboveZero, _for_norm("layernorm", "non_parametric_layernorm")] = 1e-5
    """Added to the variance in both LayerNorms."""

    rms_norm_epsilon: Annotated[AboveZero, _for_norm("rmsnorm")] = 1e-8
    """Added to the mean square in `rmsnorm`."""

    rms_norm_epsilon_placement: Annotated[Literal["inside", "outside"], _for_norm("rmsnorm")] = "inside"
    """`inside` the root, x / sqrt(mean(x²) + eps), or `outside` it, x / (sqrt(mean(x²)) + eps), as in GPT-NeoX before
    May 2025, which has no fused kernel. By default that of the checkpoint in `load`, if there is one."""

    scalenorm_epsilon: Annotated[AboveZero, _for_norm("scalenorm")] = 1e-8
    """The smallest length that `scalenorm` divides by."""

    hidden_dropout: Annotated[Probability, SAME_FUNCTION] = 0.0
    """Dropout after the embedding, and after each FFN and each mixer other than Mamba."""

    init_method: Annotated[InitMethod, SAME_FUNCTION] = "normal"
    """The initial values of embeddings, the head and the first matrices of each mixer and FFN."""

    output_layer_init_method: Annotated[InitMethod, SAME_FUNCTION] = "scaled_normal"
    """The initial values of the matrices that write into the residual stream."""

    init_method_std: Annotated[
        AboveZero, SAME_FUNCTION, _for_init("both init methods set their own deviation", *_WITH_STD)
    ] = 0.02
    """The standard deviation of `normal`, `scaled_normal` and `single_residual_scaled_normal`."""

    init_truncation: Annotated[
        AboveZero | None, SAME_FUNCTION, _for_init("neither init method is a normal distribution", *_NORMAL)
    ] = None
    """Truncate every normal initialisation at this many standard deviations."""

    use_mup: bool = False
    """muP: scale initial values, rates, logits and attention with the width, so that the settings which are best at
    `mup_base_hidden_size` stay so."""

    mup_base_hidden_size: Annotated[Positive | None, WITH_MUP] = None
    """The width of the model that the settings were tuned on. At that width muP changes nothing."""

    mup_width_keys: Annotated[tuple[str, ...] | None, ONE_OR_MANY, WITH_MUP] = None
    """The keys that are smaller in that model, in proportion to `hidden_size`. By default the widths of FFNs and of
    Mamba, and the head counts where a key sets the head size."""

    mup_init_scale: Annotated[AboveZero, SAME_FUNCTION, WITH_MUP] = 1.0
    """Multiplies the initial values that `init_method` and `output_layer_init_method` give."""

    @property
    def width_multiplier(self) -> float:
        """`hidden_size` over muP's base width, and 1 without muP."""
        return self.hidden_size / self.mup_base_hidden_size if self.use_mup and self.mup_base_hidden_size else 1.0

    @property
    def width_keys(self) -> tuple[str, ...]:
        """The keys of this type that grow with `hidden_size`, unless `mup_width_keys` names others."""
        return ()

    def sizes_at(self, width: int) -> dict[str, int]:
        """The values of the keys that grow with the width, in a model with that `hidden_size`."""
        keys = self.width_keys if self.mup_width_keys is None else self.mup_width_keys
        sizes = {key: size for key, size in self if key in keys and size}
        return {key: max(1, round(size * width / self.hidden_size)) for key, size in sizes.items()}

    def at_base_width(self) -> Self:
        """These keys in muP's base model. Only its shapes are needed, so its heads, for one, need not divide evenly."""
        width = self.mup_base_hidden_size if self.use_mup and self.mup_base_hidden_size else self.hidden_size
        return self.model_copy(update=self.sizes_at(width) | {"hidden_size": width, "mup_base_hidden_size": width})

    @property
    def norms(self) -> set[str]:
        """The kinds of norm that this part of the model has."""
        return {self.norm}

    @property
    def inner_epsilon(self) -> float:
        """That of the RMS norms that a mixer has inside it, whatever `norm` is."""
        return self.rms_norm_epsilon

    def function(self) -> dict[str, Any]:
        """What must be equal for the same weights to mean the same model, however the config spells it."""
        return self._function_of(self._keys_in_effect(type(self)))

    def _keys_in_effect(self, section: type[Section]) -> list[str]:
        return [key for key in section.model_fields if not unmet_condition(self, key)]

    def _function_of(self, keys: Iterable[str]) -> dict[str, Any]:
        fields = type(self).model_fields
        kept = {key for key in keys if SAME_FUNCTION not in fields[key].metadata}
        # muP counts only as far as it changes something, so that a run may turn it on at the base width.
        idle = {key for key in kept if key.startswith("mup_") and getattr(self, key) == self.default_of(key)}
        if self.width_multiplier == 1:
            idle |= {"use_mup", "mup_base_hidden_size", "mup_width_keys"}
        return self.model_dump(include=kept - idle)


class PositionKey(SharedKeys):
    """For the embedding and for attention, which each read some of its values."""

    pos_emb: Annotated[
        Literal["learned", "rotary", "sinusoidal", "alibi", "none"],
        BeforeValidator(_refuse_relative_positions),
        OnlyIf(lambda keys: keys.reads_pos_emb, "no layer has attention"),
    ] = "learned"
    """The position encoding. `learned` and `sinusoidal` are added to the embedding, so they reach every mixer."""

    @property
    def reads_pos_emb(self) -> bool:
        return True

    @property
    def has_absolute_positions(self) -> bool:
        return self.pos_emb in ("learned", "sinusoidal")

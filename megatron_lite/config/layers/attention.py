"""The keys of the mixers `global`, `flash` and `mla`."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from megatron_lite.config.conditions import OnlyIf, unmet_condition
from megatron_lite.config.layers.shared import SAME_FUNCTION, WITH_MUP, AboveZero, PositionKey, Probability
from megatron_lite.config.layers.sublayer import InnerNormKeys, MixerConfig
from megatron_lite.config.precision import KernelConfig
from megatron_lite.config.section import Count, Fraction, KeyProblem, Positive, Section

_ROTARY = OnlyIf(lambda keys: keys.pos_emb == "rotary", "pos_emb is not rotary")
_LLAMA3 = OnlyIf(lambda keys: keys.type == "llama3", "rope_scaling.type is not llama3")
_YARN = OnlyIf(lambda keys: keys.type == "yarn", "rope_scaling.type is not yarn")
_BY_WAVELENGTH = OnlyIf(lambda keys: keys.type != "linear", "rope_scaling.type is linear")


class RopeScaling(Section):
    type: Literal["linear", "llama3", "yarn"]
    """`linear` divides every rotary frequency by `factor`. `llama3` and `yarn` (Peng et al. 2023) divide only those of
    long wavelengths."""

    factor: AboveZero
    """The divisor of the frequencies."""

    low_freq_factor: Annotated[AboveZero, _LLAMA3] = 1.0
    """`llama3`: wavelengths above the original context over this number are scaled in full."""

    high_freq_factor: Annotated[AboveZero, _LLAMA3] = 4.0
    """`llama3`: wavelengths below the original context over this number are left alone."""

    original_max_position_embeddings: Annotated[Positive, _BY_WAVELENGTH] = 8192
    """`llama3` and `yarn`: the context that the model was first trained on."""

    beta_fast: Annotated[AboveZero, _YARN] = 32.0
    """`yarn`: frequencies with more turns than this in the original context are left alone."""

    beta_slow: Annotated[AboveZero, _YARN] = 1.0
    """`yarn`: frequencies with fewer turns than this in the original context are scaled in full."""

    attention_factor: Annotated[AboveZero | None, _YARN] = None
    """`yarn`: scales the rotated channels of queries and keys. By default 1 + 0.1 ln(`factor`)."""

    @property
    def magnitude(self) -> float:
        return (self.attention_factor or yarn_magnitude(self.factor)) if self.type == "yarn" else 1.0

    def function(self) -> dict[str, Any]:
        in_effect = {key: value for key, value in self if not unmet_condition(self, key)}
        return in_effect | ({"attention_factor": self.magnitude} if self.type == "yarn" else {})

    @model_validator(mode="after")
    def _check_betas(self) -> Self:
        if self.type == "yarn" and self.beta_fast < self.beta_slow:
            raise ValueError("beta_fast must be at least beta_slow")
        return self


def yarn_magnitude(factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * math.log(max(factor, 1))


class AttentionConfig(MixerConfig, PositionKey):
    num_attention_heads: Positive | None = None
    """Query heads. Needed if any layer has attention."""

    num_kv_heads: Positive | None = None
    """Key and value heads, for grouped-query attention. By default as many as query heads."""

    head_size: Positive | None = None
    """Channels per head. By default `hidden_size / num_attention_heads`."""

    sliding_window_width: Count | None = None
    """Sliding-window attention: a query attends to itself and this many keys before it."""

    rotary_pct: Annotated[Fraction, _ROTARY] = 1.0
    """The part of each head that is rotated."""

    rotary_emb_base: Annotated[AboveZero, _ROTARY] = 10000
    """The base of the rotary frequencies."""

    rotary_pairing: Annotated[Literal["halves", "adjacent"], _ROTARY] = "halves"
    """Which channels are rotated as a pair: i with i + half, or 2i with 2i + 1."""

    rope_scaling: Annotated[RopeScaling | None, OnlyIf(_ROTARY.holds, "it needs pos_emb: rotary", refuse=True)] = None
    """Scales the rotary frequencies for a longer context."""

    use_qk_layernorm: bool = False
    """GPT-NeoX's QK norm: one `norm` of shape [heads, head size], shared by queries and keys."""

    qk_norm: Literal["none", "head", "full"] = "none"
    """Separate norms for queries and keys, over each `head` or across the `full` width."""

    use_bias_in_attn_linear: bool = True
    """Biases in attention's projections."""

    use_bias_in_attn_output: bool | None = None
    """A bias in the output projection. By default as `use_bias_in_attn_linear`."""

    attention_scale: AboveZero | None = None
    """Multiplies the scores before the softmax. By default one over the root of the queries' head size."""

    mup_attn_temp: Annotated[AboveZero, WITH_MUP] = 1.0
    """Divides the scores before the softmax."""

    attention_output_gate: bool = False
    """Multiply the heads' output by the sigmoid of one more projection of the input, as in Qwen3-Next."""

    attention_dropout: Annotated[Probability, SAME_FUNCTION] = 0.0
    """Dropout on the attention probabilities."""

    module_name = "attention"
    norm_name = "attention_norm"
    lora_targets = ("query", "key", "value", "projection")
    masks_documents = supports_cuda_graphs = supports_context_parallel = has_sharded_dropout = True
    finetuning_keys = ("rotary_emb_base", "rope_scaling", "sliding_window_width")
    training_keys = ("attention_dropout",)
    prefers_flash_attn: ClassVar[bool] = False

    @property
    def heads(self) -> int:
        assert self.num_attention_heads is not None
        return self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden_size // self.heads

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.rotary_pct) if self.pos_emb == "rotary" else 0

    @property
    def query_width(self) -> int:
        return self.head_width

    @property
    def plain_softmax_scale(self) -> float:
        return self.attention_scale or self.query_width**-0.5

    @property
    def softmax_scale(self) -> float:
        """Under muP it falls as 1 / head size from the base model's, since queries and keys learn to align."""
        if not self.use_mup:
            return self.plain_softmax_scale
        base = self.at_base_width()
        return base.plain_softmax_scale * (base.query_width / self.query_width) / self.mup_attn_temp

    @property
    def width_keys(self) -> tuple[str, ...]:
        return ("num_attention_heads", "num_kv_heads") if self.head_size else ()

    @property
    def has_output_bias(self) -> bool:
        return self.use_bias_in_attn_linear if self.use_bias_in_attn_output is None else self.use_bias_in_attn_output

    def function(self) -> dict[str, Any]:
        is_usual_scale = math.isclose(self.plain_softmax_scale, self.query_width**-0.5)
        return super().function() | {
            "num_kv_heads": self.kv_heads,
            "head_size": self.head_width,
            "use_bias_in_attn_output": self.has_output_bias,
            "attention_scale": None if is_usual_scale else self.attention_scale,
            **({"rope_scaling": self.rope_scaling.function()} if self.rope_scaling and self.rotary_width else {}),
        }

    def context_parallel_sizes(self) -> dict[str, int]:
        return {"num_attention_heads": self.heads}

    def tensor_parallel_sizes(self) -> dict[str, int]:
        return {"num_attention_heads": self.heads, "num_kv_heads": self.kv_heads}

    def notices(self, kernels: KernelConfig) -> Iterator[str]:
        if self.width_multiplier != 1 and self.head_size is None and self.mup_width_keys is None:
            yield (
                f"muP takes the base model to have {self.heads} heads too, of {self.at_base_width().head_width} "
                f"channels. If its heads have {self.head_width}, as these do, set head_size: {self.head_width}"
            )

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads is None:
            raise KeyProblem("attention needs num_attention_heads; set it", "num_attention_heads")
        if self.head_size is None and self.hidden_size % self.heads:
            raise KeyProblem(
                "the heads must divide hidden_size; change one, or set head_size", "hidden_size", "num_attention_heads"
            )
        if self.use_mup and not self.at_base_width().head_width:
            raise KeyProblem(
                f"the base model is too narrow for {self.heads} heads. If it has fewer, set head_size",
                *("mup_base_hidden_size", "num_attention_heads"),
            )
        if self.heads % self.kv_heads:
            raise KeyProblem("num_kv_heads must divide num_attention_heads", "num_kv_heads", "num_attention_heads")
        if self.rotary_width % 2:
            raise KeyProblem(f"rotation needs an even number of channels, not {self.rotary_width}", "rotary_pct")
        if self.rope_scaling and self.rope_scaling.type == "yarn" and self.rotary_emb_base <= 1:
            raise KeyProblem("yarn needs a rotary_emb_base above 1", "rotary_emb_base", "rope_scaling")
        if self.use_qk_layernorm and (self.kv_heads != self.heads or self.qk_norm != "none"):
            raise KeyProblem(
                "use_qk_layernorm fits neither grouped heads nor qk_norm. Use qk_norm alone, which gives another model",
                "use_qk_layernorm",
            )
        if self.norm == "scalenorm" and (self.use_qk_layernorm or self.qk_norm == "full"):
            raise KeyProblem("with scalenorm, only qk_norm: head is defined", "norm", "use_qk_layernorm", "qk_norm")
        return self


class FlashAttentionConfig(AttentionConfig):
    prefers_flash_attn = True
    same_function_as = "global"


class LatentAttentionConfig(AttentionConfig, InnerNormKeys):
    q_lora_rank: Positive | None = None
    """The width of the query latent. By default queries are projected directly."""

    kv_lora_rank: Positive = 512
    """The width of the key and value latent."""

    qk_rope_head_size: Annotated[int, Field(gt=0, multiple_of=2)] = 64
    """The rotary channels that each head has beside its `head_size` content channels."""

    v_head_size: Positive | None = None
    """Channels per value head. By default `head_size`."""

    prefers_flash_attn = True

    @property
    def query_width(self) -> int:
        return self.head_width + self.qk_rope_head_size

    @property
    def value_width(self) -> int:
        return self.v_head_size or self.head_width

    def function(self) -> dict[str, Any]:
        return super().function() | {"v_head_size": self.value_width}

    @model_validator(mode="after")
    def _check_plain_heads(self) -> Self:
        clashes = {
            "pos_emb": self.pos_emb != "rotary",
            "rotary_pct": self.rotary_pct != 1,
            "num_kv_heads": self.kv_heads != self.heads,
            "qk_norm": self.qk_norm != "none",
            "use_qk_layernorm": self.use_qk_layernorm,
            "attention_output_gate": self.attention_output_gate,
        }
        if keys := [key for key, clash in clashes.items() if clash]:
            raise KeyProblem("mla needs pos_emb: rotary, and no rotary_pct, grouped heads, QK norm or gate", *keys)
        return self

"""The keys that define the model: its function, its parameters and their initial values."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from megatron_lite.config.blocks import ATTENTION_TYPES, MAX_LAYERS, block_list
from megatron_lite.config.model_checks import check_model
from megatron_lite.config.section import ONE_OR_MANY, Count, Fraction, Positive, Section

GATED_ACTIVATIONS = ("swiglu", "geglu", "reglu", "glu", "bilinear")


_NOT_THE_FUNCTION = {
    *("init_method", "output_layer_init_method", "init_method_std", "init_truncation", "reinitialize"),
    *("hidden_dropout", "attention_dropout", "mamba_selective_fp32_params", "mamba2_chunk_size"),
    # These count through the sizes that they give.
    *("make_vocab_size_divisible_by", "num_attention_heads", "num_kv_heads", "head_size"),
    *("intermediate_size", "expansion_factor", "ffn_hidden_size", "mlp_multiple_of"),
}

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
AboveZero = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class RopeScaling(Section):
    type: Literal["linear", "llama3"]
    """`linear` slows every frequency by `factor`. `llama3` slows only the long wavelengths."""

    factor: AboveZero
    """How many times slower."""

    low_freq_factor: AboveZero = 1.0
    """`llama3`: wavelengths above the original context over this number are slowed in full."""

    high_freq_factor: AboveZero = 4.0
    """`llama3`: wavelengths below the original context over this number are left alone."""

    original_max_position_embeddings: Positive = 8192
    """`llama3`: the context that the model was first trained on."""


class ModelConfig(Section):
    num_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    """The number of blocks."""

    hidden_size: Positive
    """The width of the residual stream."""

    attention_config: tuple[str, ...] = Field(default=(), validate_default=True)
    """The type of each block: `global` or `flash` (the same attention; `flash` prefers flash-attn), `mla`, `mamba`
    or `mamba2`. Give one name per layer, or `[pattern, repeats]` pairs such as `[[[mamba, flash], 6]]`, where `all`
    as the count fills the model. By default every block is `global`."""

    padded_vocab_size: Positive | None = None
    """Rows of the embedding and the head. By default the tokenizer's size, rounded up. It never depends on the
    layout."""

    make_vocab_size_divisible_by: Positive = 128
    """The multiple to which the tokenizer's size is rounded up when `padded_vocab_size` is not given."""

    no_weight_tying: bool = False
    """Give the head a matrix of its own instead of the embedding's."""

    norm: Literal["layernorm", "rmsnorm", "scalenorm", "non_parametric_layernorm"] = "layernorm"
    """The norm before each branch and before the head."""

    use_bias_in_norms: bool = True
    """Whether `layernorm` has a bias. Without it the norm is gain-only."""

    layernorm_epsilon: AboveZero = 1e-5
    """Added to the variance in both LayerNorms."""

    rms_norm_epsilon: AboveZero = 1e-8
    """Added to the mean square in `rmsnorm`, and in the inner norms of `mamba2` and `mla`."""

    rms_norm_epsilon_placement: Literal["inside", "outside"] = "inside"
    """`inside` the root, x / sqrt(mean(x²) + eps), or `outside` it, x / (sqrt(mean(x²)) + eps), as in GPT-NeoX before
    May 2025, which has no fused kernel. By default that of the checkpoint in `load`, if there is one."""

    scalenorm_epsilon: AboveZero = 1e-8
    """The smallest length that `scalenorm` divides by."""

    pos_emb: Literal["learned", "rotary", "sinusoidal", "alibi", "none"] = "learned"
    """How positions enter. `learned` and `sinusoidal` are added to the embedding, so they reach Mamba blocks too."""

    max_position_embeddings: Positive
    """The longest sequence, and the rows of a `learned` table. By default `seq_length`."""

    rotary_pct: Fraction = 1.0
    """The part of each head that is rotated."""

    rotary_emb_base: AboveZero = 10000
    """The base of the rotary frequencies."""

    rotary_pairing: Literal["halves", "adjacent"] = "halves"
    """Which channels turn together: i with i + half, or 2i with 2i + 1."""

    rope_scaling: RopeScaling | None = None
    """Stretches the rotary frequencies for a longer context."""

    num_attention_heads: Positive | None = None
    """Query heads. Needed if any block is an attention block."""

    num_kv_heads: Positive | None = None
    """Key and value heads, for grouped-query attention. By default as many as query heads."""

    head_size: Positive | None = None
    """Channels per head. By default `hidden_size / num_attention_heads`."""

    sliding_window_width: Count | None = None
    """A query sees itself and this many keys before it."""

    use_qk_layernorm: bool = False
    """GPT-NeoX's QK norm: one `norm` of shape [heads, head size], shared by queries and keys."""

    qk_norm: Literal["none", "head", "full"] = "none"
    """Separate norms for queries and keys, over each `head` or across the `full` width."""

    q_lora_rank: Positive | None = None
    """`mla`: the width of the query latent. By default queries are projected directly."""

    kv_lora_rank: Positive = 512
    """`mla`: the width of the key and value latent."""

    qk_rope_head_size: Annotated[int, Field(gt=0, multiple_of=2)] = 64
    """`mla`: the rotary channels that each head has beside its `head_size` content channels."""

    gpt_j_residual: bool = False
    """Run attention and the MLP side by side on the block's input."""

    gpt_j_tied: bool = False
    """With `gpt_j_residual`, feed both branches from one norm."""

    use_bias_in_attn_linear: bool = True
    """Biases in attention's projections."""

    use_bias_in_mlp: bool = True
    """Biases in the MLP."""

    activation: Literal[
        "gelu", "relu", "softsign", "swish", "silu", "mish", "swiglu", "geglu", "reglu", "glu", "bilinear"
    ] = "gelu"
    """The MLP's activation. The last five are gated."""

    bias_gelu_fusion: bool = False
    """Makes `gelu` the tanh approximation, as it does in GPT-NeoX."""

    intermediate_size: Positive | None = None
    """The inner width of Mamba blocks and plain MLPs. A gated MLP gets about a third of it."""

    expansion_factor: AboveZero | None = None
    """`intermediate_size` as a multiple of `hidden_size`. By default 4 for MLPs and 2 for Mamba."""

    ffn_hidden_size: Positive | None = None
    """The MLP's true hidden width, gated or not. For MLPs it replaces the two keys above."""

    mlp_multiple_of: Positive = 1
    """Rounds up the MLP width that `intermediate_size` or `expansion_factor` gives."""

    hidden_dropout: Probability = 0.0
    """Dropout after the embedding and after each branch of an attention block."""

    attention_dropout: Probability = 0.0
    """Dropout on the attention probabilities."""

    mamba_state_size: Positive = 16
    """`mamba`: state values per channel."""

    mamba_conv_width: Positive = 4
    """The width of the causal convolution in `mamba` and `mamba2`."""

    mamba_use_bias_in_conv: bool = True
    """A bias in that convolution."""

    mamba_use_bias_in_linears: bool = False
    """Biases in Mamba's input, state and output projections."""

    mamba_selective_fp32_params: bool = True
    """Keep `A_log` and `D` in fp32 when the rest is in 16 bits."""

    mamba2_state_size: Positive = 128
    """`mamba2`: state values per channel."""

    mamba2_head_size: Positive = 64
    """`mamba2`: channels per head."""

    mamba2_groups: Positive = 1
    """`mamba2`: groups of heads, each with its own B and C and its own statistics in the gated norm."""

    mamba2_chunk_size: Positive = 256
    """`mamba2`: tokens per chunk of the scan. It changes speed and memory, not the function."""

    init_method: InitMethod = "normal"
    """The initial values of embeddings, the head and the first matrices of each branch."""

    output_layer_init_method: InitMethod = "scaled_normal"
    """The initial values of the matrices that write into the residual stream."""

    init_method_std: AboveZero = 0.02
    """The deviation behind `normal`, `scaled_normal` and `single_residual_scaled_normal`."""

    init_truncation: AboveZero | None = None
    """Cut every normal initialisation at this many deviations."""

    reinitialize: Annotated[tuple[str, ...], ONE_OR_MANY] = ()
    """With `finetune`: patterns, such as `*.mlp.*`, of the parameters to draw anew instead of loading them."""

    @classmethod
    def from_resolved(cls, keys: Mapping[str, Any]) -> Self:
        """The model in a whole config, such as a checkpoint's."""
        return cls(**{key: value for key, value in keys.items() if key in cls.model_fields})

    def function(self) -> dict[str, Any]:
        """What must be equal for the same weights to mean the same model, however the config spells it."""
        keys = self.model_dump(exclude=_NOT_THE_FUNCTION)
        keys["attention_config"] = [name.replace("flash", "global") for name in self.attention_config]
        keys["max_position_embeddings"] = self.max_position_embeddings if self.pos_emb == "learned" else None
        keys["use_bias_in_norms"] = self.use_bias_in_norms and self.norm == "layernorm"
        if self.has_attention:
            keys |= {"num_attention_heads": self.heads, "num_kv_heads": self.kv_heads, "head_size": self.head_width}
            keys["ffn_hidden_size"] = self.mlp_width
        if not ATTENTION_TYPES.issuperset(self.attention_config):
            keys["intermediate_size"] = self.mamba_width
        return keys

    @property
    def vocab_size(self) -> int:
        assert self.padded_vocab_size is not None, "the vocabulary size comes from the tokenizer, which is not read yet"
        return self.padded_vocab_size

    @property
    def has_attention(self) -> bool:
        return not ATTENTION_TYPES.isdisjoint(self.attention_config)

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
    def is_gated(self) -> bool:
        return self.activation in GATED_ACTIVATIONS

    @property
    def mlp_width(self) -> int:
        return self.ffn_hidden_size or self.neox_mlp_widths()[1]

    @property
    def mamba_width(self) -> int:
        return self.inner_size(default_factor=2)

    @property
    def mamba2_heads(self) -> int:
        return self.mamba_width // self.mamba2_head_size

    def split_sizes(self) -> dict[str, int]:
        """The sizes that tensor parallelism divides, by their description."""
        sizes: dict[str, int] = {}
        if self.has_attention:
            sizes |= {"num_attention_heads": self.heads, "num_kv_heads": self.kv_heads, "MLP width": self.mlp_width}
        if "mamba" in self.attention_config:
            sizes["Mamba's inner width"] = self.mamba_width
        if "mamba2" in self.attention_config:
            sizes["Mamba-2's head count"] = self.mamba2_heads
            sizes["mamba2_groups x mamba2_state_size"] = self.mamba2_groups * self.mamba2_state_size
        return sizes

    def inner_size(self, default_factor: int) -> int:
        return self.intermediate_size or int((self.expansion_factor or default_factor) * self.hidden_size)

    def neox_mlp_widths(self) -> tuple[int, int]:
        """The hidden width as GPT-NeoX rounds it for the first matrix, and for the second."""
        size, multiple = self.inner_size(default_factor=4), self.mlp_multiple_of
        if not self.is_gated:
            return round_up(size, 2 * multiple), round_up(size, multiple)
        size = int(2 * size / 3)
        return round_up(size, 2 * multiple) // 2, round_up(size // 2, multiple)

    @field_validator("pos_emb", mode="before")
    @classmethod
    def _refuse_relative_positions(cls, value: Any) -> Any:
        if value == "rpe":
            raise ValueError("T5's relative positions (rpe) are not supported. Any other kind gives another model")
        return value

    @field_validator("attention_config", mode="before")
    @classmethod
    def _expand_patterns(cls, value: Any, info: ValidationInfo) -> Any:
        layers = info.data.get("num_layers")
        return () if layers is None else block_list(value, layers)  # a bad num_layers is reported by its own key

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        check_model(self)
        return self

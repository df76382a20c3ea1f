"""The keys of the embedding and the head."""

from typing import Annotated

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.layers.shared import SAME_FUNCTION, WITH_MUP, AboveZero, PositionKey
from megatron_lite.config.section import Count, Positive


class EmbeddingKeys(PositionKey):
    max_position_embeddings: Positive
    """The longest sequence, and the rows of a `learned` table. By default `seq_length`."""

    padded_vocab_size: Positive | None = None
    """Rows of the embedding and the head. By default the tokenizer's size, rounded up. It never depends on the
    layout."""

    make_vocab_size_divisible_by: Annotated[
        Positive, SAME_FUNCTION, OnlyIf(lambda keys: not keys.padded_vocab_size, "padded_vocab_size is set")
    ] = 128
    """The multiple to which the tokenizer's size is rounded up when `padded_vocab_size` is not given."""

    no_weight_tying: bool = False
    """Untie the output projection (the head) from the input embedding."""

    embedding_multiplier: AboveZero = 1.0
    """Scales the token embeddings, before any positions are added."""

    logits_multiplier: AboveZero = 1.0
    """Scales the logits."""

    mup_embedding_mult: Annotated[AboveZero, WITH_MUP] = 1.0
    """Scales the embedding's output, positions included."""

    mup_rp_embedding_mult: Annotated[
        AboveZero, OnlyIf(lambda keys: keys.has_absolute_positions, "pos_emb is neither learned nor sinusoidal")
    ] = 1.0
    """Scales the positions that are added to the embedding. As in GPT-NeoX, it does so without `use_mup` too."""

    mup_output_temp: Annotated[AboveZero, WITH_MUP] = 1.0
    """Divides the logits."""

    score_head_size: Count = 0
    """The outputs of a linear head beside the vocabulary's, `head.score`. By default what `train_impl` needs."""

    @property
    def mup_token_factor(self) -> float:
        return self.mup_embedding_mult if self.use_mup else 1.0

    @property
    def mup_position_factor(self) -> float:
        return self.mup_token_factor * self.mup_rp_embedding_mult

    @property
    def mup_logit_factor(self) -> float:
        return 1 / (self.width_multiplier * self.mup_output_temp) if self.use_mup else 1.0

    mtp_heads: Annotated[Count, SAME_FUNCTION] = 0
    """Multi-token prediction: extra heads, of which the k-th predicts the token k places after the next one. Only
    training uses them. A fine-tune may change their number."""

    mtp_loss_weight: Annotated[AboveZero, SAME_FUNCTION, OnlyIf(lambda keys: keys.mtp_heads, "mtp_heads is 0")] = 0.3
    """Adds this times the mean of those heads' losses to the objective. They are logged apart, as `train/mtp_loss`."""

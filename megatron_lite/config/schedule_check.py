"""What a curriculum cannot be combined with. Its lengths under a layout are checked with the layout."""

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.optimization import LossConfig
from megatron_lite.config.precision import FLOAT8_ALIGNMENT, PrecisionConfig
from megatron_lite.config.schedule import BatchConfig
from megatron_lite.config.section import KeyProblem


def check_curriculum(batch: BatchConfig, loss: LossConfig) -> None:
    if batch.curriculum_learning and loss.examples:
        raise KeyProblem(
            f"{loss.train_impl} judges whole responses, and a curriculum would cut their ends off; remove it",
            *("curriculum_learning", "train_impl"),
        )


def check_float8_lengths(batch: BatchConfig, precision: PrecisionConfig, layout: LayoutConfig, micro: int) -> None:
    if precision.float8_recipe in (None, "rowwise_with_gw_hp"):
        return
    ranks = layout.context_size * (layout.tensor_size if layout.sequence_parallel else 1)
    for length in batch.lengths[1:]:
        if micro * length % (ranks * FLOAT8_ALIGNMENT):
            raise KeyProblem(
                f"a rank needs a multiple of {FLOAT8_ALIGNMENT} tokens, and at the curriculum's length of {length} it "
                f"has {micro * length / ranks:g}; change the lengths",
                *("float8_recipe", "curriculum_learning"),
            )

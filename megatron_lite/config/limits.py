"""The largest sizes that a config may ask for. They lie far above real use, and turn a typo into a quick error.

A key with no limit here, such as an interval, costs nothing however large it is.
"""

from collections.abc import Iterable
from typing import NamedTuple

from megatron_lite.config.layers.shared import MAX_LAYERS
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.schedule import BatchConfig, BatchSizes, RunConfig
from megatron_lite.config.section import KeyProblem, Section


class Limit(NamedTuple):
    most: int
    what: str
    keys: tuple[str, ...] = ()
    """The keys that each may not exceed it."""

    def check(self, amount: float, *keys: str) -> None:
        if amount > self.most:
            raise KeyProblem(f"{self.excess(amount)}; lower it", *keys)

    def excess(self, amount: float) -> str:
        shown = f"{amount:,.0f}" if amount < 10**21 else "over 10^21"
        return f"{shown} is too large: the limit is {self.most:,} {self.what}"


STEPS = Limit(10**11, "steps in a run", ("train_iters",))
SAMPLES = Limit(10**12, "samples in a run, or in all its validations")
STEP_SAMPLES = Limit(
    10**8, "samples in a step", ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
)
LENGTHS = Limit(20_000, "lengths in a curriculum")
STEP_TOKENS = Limit(10**11, "tokens in a step")
_LAYOUT_KEYS = ("model_parallel_size", "pipe_parallel_size", "context_parallel_size")
RANKS = Limit(10**6, "ranks in a job", (*_LAYOUT_KEYS, "global_num_gpus", "num_nodes"))
LOCAL_RANKS = Limit(1024, "ranks on one machine", ("num_gpus",))

LIMITS = (
    STEPS,
    Limit(10**17, "tokens in a run", ("train_tokens",)),
    Limit(10**9, "passes, or multiples of 20 tokens per parameter", ("train_epochs", "chinchilla_multiple")),
    SAMPLES,
    Limit(10**8, "batches in a validation", ("eval_iters",)),
    Limit(10**8, "tokens in a sample", ("seq_length",)),
    STEP_SAMPLES,
    STEP_TOKENS,
    LENGTHS,
    Limit(MAX_LAYERS, "layers", ("num_layers",)),
    Limit(100, "multi-token prediction heads", ("mtp_heads",)),
    Limit(
        10**6,
        "channels, heads, groups or experts",
        (
            *("hidden_size", "head_size", "num_attention_heads", "num_kv_heads", "expansion_factor"),
            *("mup_base_hidden_size", "q_lora_rank", "kv_lora_rank", "qk_rope_head_size", "lora.rank"),
            *("mamba_state_size", "mamba_conv_width", "mamba2_state_size", "mamba2_head_size", "mamba2_groups"),
            *("mamba_dt_rank", "mamba3_state_size", "mamba3_head_size", "mamba3_groups", "v_head_size"),
            *("deltanet_key_heads", "deltanet_value_heads", "deltanet_key_head_size", "deltanet_value_head_size"),
            *("deltanet_conv_width", "moe_num_experts", "moe_top_k", "moe_num_groups", "moe_top_groups"),
        ),
    ),
    Limit(
        10**8,
        "inner channels",
        (
            *("intermediate_size", "ffn_hidden_size", "mlp_multiple_of"),
            *("moe_ffn_hidden_size", "moe_shared_ffn_hidden_size", "moe_latent_size"),
        ),
    ),
    Limit(10**8, "vocabulary entries", ("padded_vocab_size", "make_vocab_size_divisible_by")),
    Limit(2**63 - 1, "positions", ("sliding_window_width", "rope_scaling.original_max_position_embeddings")),
    RANKS,
    LOCAL_RANKS,
    Limit(10**8, "generated samples", ("num_samples",)),
)


def check_keys(sections: Iterable[Section]) -> None:
    values = {key: value for section in sections for key, value in section}
    for limit in LIMITS:
        for key in limit.keys:
            block, _, inner = key.partition(".")
            limit.check((getattr(values.get(block), inner, None) if inner else values.get(key)) or 0, key)
    for _, samples in values.get("batch_size_schedule", ()):
        STEP_SAMPLES.check(samples, "batch_size_schedule")
    if curriculum := values.get("curriculum_learning"):
        LENGTHS.check(curriculum.length_count, "curriculum_learning")


def check_job_size(layout: LayoutConfig, batch: BatchConfig, run: RunConfig, world_size: int) -> None:
    """The products of keys that are known before any data is read."""
    RANKS.check(max(world_size, layout.ranks_per_sample), *_LAYOUT_KEYS)
    try:
        sizes = batch.sizes(layout.data_size(world_size))
    except KeyProblem:  # the layout's check says it better
        return
    STEP_TOKENS.check(sizes.tokens, "seq_length", *STEP_SAMPLES.keys)
    STEP_TOKENS.check(batch.largest(sizes).tokens, "seq_length", "batch_size_schedule")
    check_run_length(run, sizes, run.train_iters or (run.train_tokens or 0) // sizes.tokens)


def check_run_length(run: RunConfig, sizes: BatchSizes, steps: int) -> None:
    STEPS.check(steps, *run.budget_keys)
    SAMPLES.check(steps * sizes.samples, *run.budget_keys)
    validations = steps // max(1, sizes.steps_in(run.eval_interval or "100%", steps)) + 1
    SAMPLES.check(validations * run.eval_iters * sizes.samples, "eval_iters", "eval_interval", *run.budget_keys)

"""Refuse data keys that do not fit the objective, and batches that it cannot use."""

from megatron_lite.config.data import SPLITS, DataConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.objectives import PREFERENCE_DATA
from megatron_lite.config.optimization import LossConfig
from megatron_lite.config.schedule import BatchConfig, BatchSizes
from megatron_lite.config.section import KeyProblem


def check_preference_files(data: DataConfig, train_impl: str) -> None:
    kind = PREFERENCE_DATA.get(train_impl)
    reads_pairs = kind is not None and kind.sequences == 2
    if data.dataset_impl == "pairwise" and not reads_pairs:
        raise KeyProblem("only train_impl: dpo and rm read pairs; set one of them", "dataset_impl", "train_impl")
    for split in SPLITS:
        plain, pos, neg, rewards = (
            f"{name}_data_paths" for name in (split, f"pos_{split}", f"neg_{split}", f"{split}_reward")
        )
        plain_labels, pos_labels, neg_labels = (key.replace("_data_", "_label_data_") for key in (plain, pos, neg))
        if of_pairs := list(filter(data.listed, (pos, neg, pos_labels, neg_labels))):
            if not reads_pairs:
                raise KeyProblem("only train_impl: dpo and rm read pairs; set one of them", of_pairs[0], "train_impl")
            for key in filter(data.listed, (plain, plain_labels)):
                raise KeyProblem("both name this split's data; keep one of them", of_pairs[0], key)
            _check_counts(data, pos, neg, *of_pairs)
            if data.listed(pos_labels) or data.listed(neg_labels):
                _check_counts(data, pos_labels, neg_labels)
        if data.listed(rewards):
            if kind is None or reads_pairs:
                raise KeyProblem("only train_impl: kto reads rewards; set that", rewards, "train_impl")
            _check_counts(data, plain, rewards)


def check_preference_run(data: DataConfig, batch: BatchConfig, loss: LossConfig, sizes: BatchSizes) -> None:
    if loss.examples is None:
        return
    if data.is_demo:
        raise KeyProblem("it needs data with preferences; set train_data_paths", "train_impl")
    if (
        loss.examples.sequences == 1
        and min([sizes.samples, *(each[1] for each in batch.batch_size_schedule or ())]) < 2
    ):
        raise KeyProblem(
            "KTO pairs each prompt with another example's completion, so a global batch needs at least 2 examples",
            *("train_impl", "train_batch_size", "batch_size_schedule"),
        )


def _check_counts(data: DataConfig, first: str, *others: str) -> None:
    for other in others:
        if (needed := len(data.listed(first))) != (given := len(data.listed(other))):
            raise KeyProblem(f"{other} has {given} entries and {first} has {needed}. Give one for each", other, first)


def obstacle_to_packing(model: ModelConfig) -> str | None:
    """Why a micro-batch's sequences cannot be joined in one row without the micro-batch size changing the result."""
    if model.expert_counts:
        return "a router balances each row"
    return "a plugin's layer may act on whole rows" if model.registered_types else None

"""The keys of DPO, KTO and reward models, and those that name GPT-NeoX's files for them."""

from typing import Annotated, Any, Literal

from pydantic import field_validator

from megatron_lite.config.conditions import EVALUATES, OnlyIf, never
from megatron_lite.config.layers.shared import AboveZero
from megatron_lite.config.neox_keys import ONLINE_LEARNING
from megatron_lite.config.section import ONE_OR_MANY, FilePath, NonNegative, Section

Paths = Annotated[tuple[FilePath, ...] | None, ONE_OR_MANY]

_FOR_DPO = OnlyIf(lambda keys: keys.train_impl == "dpo", "train_impl is not dpo")
_FOR_KTO = OnlyIf(lambda keys: keys.train_impl == "kto", "train_impl is not kto")


class PreferenceConfig(Section):
    dpo_beta: Annotated[AboveZero, _FOR_DPO] = 0.1
    """DPO's reward is this times the log-ratio of the model to the reference. More keeps the two closer."""

    dpo_reference_free: Annotated[bool, _FOR_DPO] = False
    """Take the reference's log-probabilities to be 0."""

    kto_beta: Annotated[AboveZero, _FOR_KTO] = 0.1
    """KTO's reward is this times the log-ratio of the model to the reference."""

    kto_desirable_weight: Annotated[NonNegative, _FOR_KTO] = 1.0
    """The weight of a desirable example's loss."""

    kto_undesirable_weight: Annotated[NonNegative, _FOR_KTO] = 1.0
    """The weight of an undesirable example's loss."""


class PreferenceFiles(Section):
    """A part of `DataConfig`."""

    dataset_impl: Annotated[Literal["gpt2", "pairwise"], never("train_impl decides whether pairs are read")] = "gpt2"
    """`pairwise` goes with `train_impl: dpo` and `rm`, which read pairs with or without it."""

    pos_train_data_paths: Paths = None
    """In place of `train_data_paths`: the `.bin`/`.idx` files of the chosen sequences. Document i of each is paired
    with document i of the same entry of `neg_train_data_paths`."""

    pos_train_label_data_paths: Paths = None
    """Their labels. Without them, every token counts."""

    neg_train_data_paths: Paths = None
    """The rejected sequences."""

    neg_train_label_data_paths: Paths = None
    """Their labels."""

    pos_valid_data_paths: Annotated[Paths, EVALUATES] = None
    """The chosen sequences for validation."""

    pos_valid_label_data_paths: Annotated[Paths, EVALUATES] = None
    """Their labels."""

    neg_valid_data_paths: Annotated[Paths, EVALUATES] = None
    """The rejected sequences for validation."""

    neg_valid_label_data_paths: Annotated[Paths, EVALUATES] = None
    """Their labels."""

    pos_test_data_paths: Annotated[Paths, EVALUATES] = None
    """The chosen sequences for the final test."""

    pos_test_label_data_paths: Annotated[Paths, EVALUATES] = None
    """Their labels."""

    neg_test_data_paths: Annotated[Paths, EVALUATES] = None
    """The rejected sequences for the final test."""

    neg_test_label_data_paths: Annotated[Paths, EVALUATES] = None
    """Their labels."""

    train_reward_data_paths: Paths = None
    """For KTO: beside each token file of `train_data_paths`, a file with a reward for each document. Above 0 is
    desirable, and below 0 undesirable."""

    valid_reward_data_paths: Annotated[Paths, EVALUATES] = None
    """The rewards of the validation datasets."""

    test_reward_data_paths: Annotated[Paths, EVALUATES] = None
    """The rewards of the test datasets."""

    @field_validator("dataset_impl", mode="before")
    @classmethod
    def _refuse_online(cls, value: Any) -> Any:
        if value == "online":
            raise ValueError(ONLINE_LEARNING.refusal(value))
        return value

    def listed(self, key: str) -> tuple[str, ...]:
        return getattr(self, key) or ()

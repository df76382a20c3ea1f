"""From the data keys to datasets of examples: GPT-NeoX's token files, or raw rows by way of the cache."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatron_lite.config.data import DataConfig, Split
from megatron_lite.config.objectives import ExampleKind
from megatron_lite.data.chat.rewards import read_rewards
from megatron_lite.data.chat.sources import open_conversations
from megatron_lite.data.inputs import Inputs, pair_named
from megatron_lite.data.opening import open_source
from megatron_lite.data.preferences import rows
from megatron_lite.data.preferences.examples import Examples, examples_of
from megatron_lite.data.readers.fields import first_fields, has_fields
from megatron_lite.data.source import Source
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

_VERSION = 1  # raise it when the same rows give other examples


@dataclass(frozen=True)
class ExampleOpener:
    kind: ExampleKind
    data: DataConfig
    tokenizer: Tokenizer
    vocab_size: int
    seq_length: int

    def listed(self, split: Split, entry: int) -> Examples:
        """One entry of a split's lists."""
        data = self.data
        if data.listed(f"pos_{split}_data_paths"):
            members = [self._token_file(f"{side}_{split}", entry) for side in ("pos", "neg")]
            return examples_of(members, None, self.seq_length, scores_the_end=False)
        if rewards := data.listed(f"{split}_reward_data_paths"):
            source = self._token_file(split, entry)
            return examples_of([source], _rewards_of(source, rewards[entry]), self.seq_length, scores_the_end=False)
        return self.raw(data.paths(split)[entry], split)

    def raw(self, given: str, split: Split = "train") -> Examples:
        inputs, is_pair = Inputs.find(given, self.data), self.kind.sequences == 2
        answers = rows.PAIR if is_pair else (rows.COMPLETION,)
        if not all(map(has_fields, inputs.paths)):
            fields = "'chosen' and 'rejected'" if is_pair else "'prompt', 'completion' and 'label'"
            keys = f"pos_{split}_data_paths and neg_{split}_data_paths" if is_pair else f"{split}_reward_data_paths"
            raise DataError(
                f"{inputs.name} is not JSON, Parquet or Arrow, from which this train_impl reads the fields {fields}. "
                f"For token files, set {keys}."
            )
        first = first_fields(inputs.paths)
        parse, encoder = rows.pair_of if is_pair else rows.rated_completion_of, None
        if not any(rows.holds_messages(first.get(key)) for key in (rows.PROMPT, *answers)):
            if first.get(rows.PROMPT) is not None and self.tokenizer.settings.templates:
                reading = "turns of a conversation, under the chat template"
            else:  # also if the first row is faulty, which reading it then reports
                reading, parse = (
                    "plain text, with no chat template",
                    rows.pair_of_texts if is_pair else rows.rated_text_of,
                )
                encoder = rows.TextEncoder(self.tokenizer, self.data)
            if answers[0] in first:
                notice(f"the strings of {inputs.name} are read as {reading}")
        key = [parse.__name__, _VERSION, encoder and [self.data.prepend_bos, self.data.append_eod]]
        members, rewards = open_conversations(
            inputs, self.data, self.tokenizer, self.vocab_size, parse, key, "assistant", encoder
        )
        return examples_of(members, rewards, self.seq_length, self.kind.is_scored)

    def _token_file(self, prefix: str, entry: int) -> Source:
        def opened(key: str, labels: bool) -> Source:
            given = self.data.listed(key)[entry]
            return open_source(given, self.data, self.tokenizer, self.vocab_size, labels)

        source, labels = opened(f"{prefix}_data_paths", False), f"{prefix}_label_data_paths"
        return source.with_labels(opened(labels, True)) if self.data.listed(labels) else source


def _rewards_of(source: Source, given: str) -> np.ndarray:
    rewards = read_rewards(pair_named(given) or Path(given))
    if len(rewards) != len(source.file):
        raise DataError(
            f"{given} has {len(rewards):,} rewards, and {source.name} has {len(source.file):,} documents. "
            "Write both with one run of preprocess."
        )
    if not np.isfinite(rewards).all():
        raise DataError(f"The reward of document {int(np.isfinite(rewards).argmin()):,} in {given} is no number.")
    return rewards

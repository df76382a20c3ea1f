"""A split's data as a pure function from the global sample number to tokens."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from megatron_lite.data.mix import Mix
from megatron_lite.data.plan import Plan
from megatron_lite.data.samples import Packing, Rows, Samples, blank_rows
from megatron_lite.data.source import Source
from megatron_lite.utils.errors import DataError


class SampleStream:
    """Endless, and safe to read from several threads. The indexes for the first `samples` are built at once."""

    def __init__(self, sources: Sequence[Source], packing: Packing, plan: Plan, samples: int) -> None:
        self.start, self.consumed = plan.start, plan.consumed
        self.samples = samples
        self._plan, self._packing = plan, packing
        self.sources, self.seq_length, self.eod_id = sources, packing.seq_length, packing.eod_id
        self.paths = [source.name for source in sources]
        self.has_labels = [source.labels is not None for source in sources]
        self.names = _short_names(self.paths)
        self._mix = Mix(plan, samples, sources[0].cache)
        self._datasets = [
            Samples(source, packing, plan.seed, member.planned, member.earlier)
            for source, member in zip(sources, plan.members, strict=True)
        ]
        self.passes: list[float] = []  # over each dataset, by the end
        for dataset, served in zip(self._datasets, self._mix.roughly_served(samples), strict=True):
            dataset.prepare(served - 1)
            dataset.point_out_long_documents()
            self.passes.append(dataset.passes(served))

    def rows(self, first: int, count: int) -> Rows:
        """Samples `first` to `first + count - 1`."""
        rows = blank_rows(count, self.seq_length)
        for row in range(count):
            dataset, position = self._locate(first + row)
            dataset.read_into(rows, row, position)
        return rows

    def document(self, sample: int) -> tuple[Source, int]:
        """The dataset of a sample, and the number in it of the sample's first document."""
        dataset, position = self._locate(sample)
        order, number = dataset.locate(position)
        return dataset.source, int(order.documents[order.starts[number, 0]])

    def _locate(self, sample: int) -> tuple[Samples, int]:
        if sample < self.start:
            raise DataError(
                f"Sample {sample:,} was read before the data was changed at sample {self.start:,}. "
                "To see it, use the config and a checkpoint from before that change."
            )
        dataset, position = self._mix.locate(sample)
        return self._datasets[dataset], position

    def datasets(self, first: int, count: int) -> np.ndarray:
        """For each of those samples, the index of its dataset in `names`."""
        return self._mix.datasets(first, count)

    def tokens_read(self, consumed: int) -> list[int]:
        """From each dataset, once `consumed` samples are read. Padding counts."""
        return [
            served * self._packing.seq_length + sum(each.served * each.seq_length for each in member.earlier)
            for member, served in zip(self._plan.members, self._mix.served(consumed), strict=True)
        ]

    def move_stages(self, starts: Sequence[int]) -> None:
        """After a rollback has passed over samples. `starts` has an entry for each of `data_stages`."""
        own = list(starts[len(starts) - len(self._plan.stage_starts) :])
        self._plan = self._plan.model_copy(update={"stage_starts": own})
        self._mix = Mix(self._plan, self.samples, self._datasets[0].source.cache)

    def state(self, consumed: int) -> dict[str, Any]:
        """What a checkpoint keeps once `consumed` samples are read. It is the same on every rank."""
        return self._plan.stored_at(consumed)

    def describe(self) -> str:
        passes = f"{'up to ' if len(self._datasets) > 1 else ''}{max(self.passes):,.2f} passes"
        return f"{self.samples:,} samples from {self.describe_data(passes)}"

    def describe_packing(self) -> str:
        """The shares in one pass over each dataset whose documents stay whole. Empty if there is none."""
        parts = []
        for name, dataset in zip(self.names, self._datasets, strict=True):
            if (fill := dataset.fill()) is not None:
                room, file = fill.samples * (self._packing.seq_length + 1), dataset.source.file
                kind = "conversations" if dataset.source.holds_conversations else "documents"
                parts.append(
                    f"{name}: "
                    * (len(self.names) > 1)
                    + f"{1 - fill.tokens / room:.1%} padding, {fill.trained / fill.tokens:.1%} of the other tokens "
                    f"trained on; of {len(file):,} {kind}, {fill.cut:,} cut and {fill.left_out:,} dropped"
                )
        return "; ".join(parts)

    def describe_data(self, *more: str) -> str:
        sources = self.sources
        documents, tokens = sum(len(s.file) for s in sources), sum(s.file.token_count for s in sources)
        origin = sources[0].name if len(sources) == 1 else f"a blend of {len(sources)} datasets"
        return f"{origin} ({', '.join([f'{documents:,} documents', f'{tokens:,} tokens', *more])})"


def _short_names(paths: Sequence[str]) -> list[str]:
    """For metrics: what is left of each path without the folders, the suffixes and the wildcards that all share."""
    parts = [re.sub(r"(_text_document)?(\.[a-z]\w*)*$", "", path).strip("/").split("/") for path in paths]
    head = min(_shared_length(parts), min(map(len, parts)) - 1)
    tail = min(_shared_length([each[::-1] for each in parts]), min(map(len, parts)) - head - 1)
    names = [re.sub(r"[^\w.+-]+", "-", "-".join(each[head : len(each) - tail])).strip("-") for each in parts]
    counts = Counter(names)
    return [name if name and counts[name] == 1 else f"{name}-{index}".lstrip("-") for index, name in enumerate(names)]


def _shared_length(lists: list[list[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*lists, strict=False))))

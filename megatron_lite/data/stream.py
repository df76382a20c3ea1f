"""A split's data as a pure function from the global sample number to tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from megatron_lite.data.blend import Blend
from megatron_lite.data.plan import Plan
from megatron_lite.data.samples import Packing, Rows, Samples
from megatron_lite.data.source import Source
from megatron_lite.utils.errors import DataError


class SampleStream:
    """Endless, and safe to read from several threads. The indexes for the first `samples` are built at once."""

    def __init__(self, sources: Sequence[Source], packing: Packing, plan: Plan, samples: int) -> None:
        self.start, self.consumed = plan.start, plan.consumed
        self.samples = samples
        self._plan, self._packing = plan, packing
        remaining = max(0, samples - plan.start)
        self._blend = Blend([member.weight for member in plan.members], remaining, sources[0].cache)
        self._datasets = [
            Samples(source, packing, plan.seed, member.planned, member.earlier)
            for source, member in zip(sources, plan.members, strict=True)
        ]
        self.passes: list[float] = []  # over each dataset, by the end
        to_come = self._blend.roughly_served(remaining)
        for dataset, member, more in zip(self._datasets, plan.members, to_come, strict=True):
            served = member.served + more
            dataset.prepare(served - 1)
            dataset.point_out_long_documents()
            self.passes.append(dataset.passes(served))

    def rows(self, first: int, count: int) -> Rows:
        """Samples `first` to `first + count - 1`."""
        plan, seq_length = self._plan, self._packing.seq_length
        if first < plan.start:
            raise DataError(
                f"Sample {first:,} was read before the data was changed at sample {plan.start:,}. "
                "To see it, use the config and a checkpoint from before that change."
            )
        rows = Rows(
            tokens=np.zeros((count, seq_length + 1), np.int64),
            targets=np.empty((count, seq_length), np.int64),
            documents=np.empty((count, seq_length), np.int32),
        )
        for row in range(count):
            dataset, position = self._blend.locate(first + row - plan.start)
            self._datasets[dataset].read_into(rows, row, plan.members[dataset].served + position)
        return rows

    def state(self, consumed: int) -> dict[str, Any]:
        """What a checkpoint keeps once `consumed` samples are read. It is the same on every rank."""
        return self._plan.model_dump() | {"consumed": int(consumed)}

    def describe(self) -> str:
        sources = [dataset.source for dataset in self._datasets]
        documents, tokens = sum(len(s.file) for s in sources), sum(s.file.token_count for s in sources)
        origin = sources[0].name if len(sources) == 1 else f"a blend of {len(sources)} datasets"
        passes = f"{'up to ' if len(sources) > 1 else ''}{max(self.passes):,.2f} passes"
        return f"{self.samples:,} samples from {origin} ({documents:,} documents, {tokens:,} tokens, {passes})"

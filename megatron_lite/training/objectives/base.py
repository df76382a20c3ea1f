"""What an objective declares, and the batch that it is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torch import Tensor

from megatron_lite.config import NeoXArgs
from megatron_lite.model.output import ModelOutput


@dataclass(frozen=True)
class Batch:
    """One micro-batch: consecutive samples of the data stream. Its tensors are [rows, length]."""

    first_sample: int
    tokens: Tensor
    targets: Tensor
    """The next tokens, negative where labels or masks leave nothing to predict."""
    documents: Tensor
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """From `Objective.fields`."""
    totals: Mapping[str, Tensor] = field(default_factory=dict)
    """From `Objective.prepass`, summed over the global batch."""
    for_prepass: "Batch | None" = None
    """Other rows, which `Objective.prepass` is given in place of these."""
    target_count: int | None = None
    """How many targets are not negative, counted on the host."""

    def map(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        tokens, targets, documents = map(move, (self.tokens, self.targets, self.documents))
        fields = {name: move(values) for name, values in self.fields.items()}
        others = self.for_prepass and self.for_prepass.map(move)
        return replace(self, tokens=tokens, targets=targets, documents=documents, fields=fields, for_prepass=others)


class Objective:
    """A step minimises the sum of `loss` over the global batch, divided by the sum of `count`.

    Both are sums so that neither the micro-batch size nor the layout can change the result.
    """

    score_size: ClassVar[int] = 0
    """The outputs of a linear head of its own, `ModelOutput.scores`."""
    main_metric: ClassVar[str] = "loss"
    """The one that is shown, and watched for spikes. By default the loss itself."""

    def __init__(self, config: NeoXArgs) -> None:
        self.config = config

    def fields(self, batch: Batch) -> dict[str, Tensor]:
        """Further tensors for a batch. They are made on the host, in the thread that reads ahead."""
        return {}

    def count(self, batch: Batch) -> float:
        """This batch's part of the divisor, on the host. By default its unmasked targets."""
        return int((batch.targets >= 0).sum())

    def prepass(self, output: ModelOutput, batch: Batch) -> dict[str, Tensor]:
        """If overridden, each global batch first gets a pass without gradients, in which these are summed."""
        return {}

    def loss(self, output: ModelOutput, batch: Batch) -> Tensor:
        """Summed over the batch."""
        raise NotImplementedError

    def final_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """From those of a step or an evaluation, to what is logged."""
        return metrics

    @property
    def has_prepass(self) -> bool:
        return type(self).prepass is not Objective.prepass

"""Tables that pair our parameters with another project's tensors. Each is read in both directions."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from megatron_lite.config.model import ModelConfig
from megatron_lite.interop.layers import attention_of
from megatron_lite.model import Build, LanguageModel
from megatron_lite.parallel.sharding import Shape, Sharding
from megatron_lite.utils.errors import CheckpointError

Form = Literal["plain", "by_head", "depthwise"]
"""`by_head`: rows run q0 k0 v0 q1 ..., where ours run Q, K, V. With grouped heads, each query head is followed by an
equal slice of K and of V. `depthwise`: [channels, 1, width]."""


class Stored(NamedTuple):
    """The other format's names for a module or parameter. Several are a fused projection's parts, in our order."""

    names: tuple[str, ...]
    form: Form = "plain"


Table = Mapping[str, str | Stored]
"""From the name of a module, or of a single parameter. On both sides `#` stands for the layer's number."""

ALWAYS_ZERO = Stored(())
"""The other format has no such parameter."""


@dataclass(frozen=True)
class WeightMapping:
    """One of our parameters, and the tensors that hold it on the other side."""

    ours: str
    theirs: tuple[str, ...]
    form: Form
    sharding: Sharding
    head_size: int

    @property
    def _parts(self) -> Shape:
        return self.sharding.parts or ()

    @property
    def their_shapes(self) -> list[Shape]:
        rows, *others = self.sharding.shape
        if len(self.theirs) > 1:
            return [(part, *others) for part in self._parts]
        return [(rows, 1, *others) if self.form == "depthwise" and others else (rows, *others)]

    def to_ours(self, read: Callable[[str], Tensor]) -> Tensor:
        if not self.theirs:
            return torch.zeros(self.sharding.shape)
        parts = [read(name) for name in self.theirs]
        for name, part, shape in zip(self.theirs, parts, self.their_shapes, strict=True):
            if part.shape != shape or not part.is_floating_point():
                raise CheckpointError(
                    f"{name} is {part.dtype} of shape {list(part.shape)}, but the config calls for real numbers of "
                    f"shape {list(shape)}. Check that the config belongs to these weights"
                )
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.form == "by_head":
            heads = self._parts[0] // self.head_size
            by_head = joined.unflatten(0, (heads, -1)).split([part // heads for part in self._parts], dim=1)
            joined = torch.cat([each.flatten(0, 1) for each in by_head])
        return joined.reshape(self.sharding.shape)

    def to_theirs(self, values: Tensor) -> dict[str, Tensor]:
        if not self.theirs:
            if values.any():
                raise CheckpointError(f"transformers has no place for {self.ours}, and its values are not zero")
            return {}
        if self.form == "by_head":
            values = values.unflatten(0, (3, -1, self.head_size)).transpose(0, 1).flatten(0, 2)
        shapes = self.their_shapes
        parts = values.split([shape[0] for shape in shapes])
        return {name: part.reshape(shape) for name, part, shape in zip(self.theirs, parts, shapes, strict=True)}


def weight_mappings(table: Table, config: ModelConfig, first_layer: int = 0) -> list[WeightMapping]:
    """A mapping for each parameter of the model. The other format numbers its layers from `first_layer`."""
    head_size = attention.head_width if (attention := attention_of(config)) else 0
    found = []
    for name, spec in LanguageModel(Build(config)).specs.items():
        layer = re.match(r"blocks\.(\d+)", name)
        pattern, number = (name.replace(layer[1], "#", 1), int(layer[1]) + first_layer) if layer else (name, 0)
        module, _, leaf = pattern.rpartition(".")
        entry, suffix = (table[pattern], "") if pattern in table else (table.get(module), f".{leaf}")
        if entry is None:
            raise CheckpointError(f"the other format has no place for the parameter {name}")
        names, form = Stored((entry,)) if isinstance(entry, str) else entry
        theirs = tuple(each.replace("#", str(number)) + suffix for each in names)
        found.append(WeightMapping(name, theirs, form, spec.sharding, head_size))
    return found


def check_all_placed(table: Iterable[WeightMapping], stored: Collection[str], source: object) -> None:
    """Every parameter must have its tensors, and every tensor its parameter."""
    needed = [name for mapping in table for name in mapping.theirs]
    if missing := [name for name in needed if name not in stored]:
        raise CheckpointError(
            f"{source} lacks {len(missing)} of the tensors that its config calls for, such as {missing[0]}. "
            "Check that it is a whole language model, and that the config belongs to it"
        )
    if extra := sorted(set(stored) - set(needed)):
        raise CheckpointError(
            f"{source} holds {len(extra)} tensor(s) for which its config has no place, such as {extra[0]}. "
            "Check that the config belongs to it"
        )

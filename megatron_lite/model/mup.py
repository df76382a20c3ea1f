"""muP, the maximal update parametrisation (Yang et al. 2022): each parameter is scaled by how its shape has grown.

The model is declared a second time at the base width, which costs no memory, and the shapes are compared. So a layer
type needs no code for muP. The two factors of the forward pass, on the logits and on attention's scores, are properties
of the config.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from megatron_lite.model.initialization import MethodInit
from megatron_lite.model.parameters import Growth, ParameterSpec
from megatron_lite.parallel.sharding import Sharding
from megatron_lite.utils.errors import ConfigError


def with_mup(specs: Mapping[str, ParameterSpec], base: Mapping[str, ParameterSpec]) -> dict[str, ParameterSpec]:
    """`base` has the same parameters at the base width."""
    if odd := sorted(specs.keys() ^ base.keys()):
        raise ConfigError(
            f"use_mup needs the same parameters at every width, but only one of hidden_size and mup_base_hidden_size "
            f"gives {odd[0]}. Let that layer's parameters grow in size, and not in number"
        )
    if empty := [name for name, spec in base.items() if 0 in (*spec.shape, *(spec.sharding.parts or ()))]:
        raise ConfigError(
            f"at mup_base_hidden_size, {empty[0]} would have an empty part, as when not one head fits in that width. "
            "Raise mup_base_hidden_size"
        )
    # The logits are divided by the width multiplier. That makes the head like the embedding, so the two can be tied.
    return {name: _scaled(spec, base[name], name == "head.weight") for name, spec in specs.items()}


def adapters_with_mup(
    A: ParameterSpec, B: ParameterSpec, owner: ParameterSpec, part: int | None
) -> tuple[ParameterSpec, ParameterSpec]:
    """LoRA's rank is fixed, so A grows like the inputs of its matrix, and B like the outputs."""
    if owner.base is None or owner.role != "matrix":  # the head's adapter reads an input that is divided already
        return A, B
    (outputs, inputs), parts, rank = owner.base.shape, owner.base.parts, A.shape[0]
    if parts is not None and part is not None:
        outputs, parts = parts[part], (parts[part],)
    return (
        replace(A, base=Sharding((rank, inputs)), growth=Growth(inputs=owner.growth.inputs)),
        replace(B, base=Sharding((outputs, rank), B.sharding.axis, parts), growth=Growth(outputs=B.shape[0] / outputs)),
    )


def _scaled(spec: ParameterSpec, base: ParameterSpec, is_vocabulary_head: bool) -> ParameterSpec:
    is_table = is_vocabulary_head or spec.role == "embedding"
    inputs = 1.0 if is_table else spec.fan_in / base.fan_in
    outputs = spec.shape[-1] / base.shape[-1] if is_table else spec.fan_out / base.fan_out
    init = spec.init
    if isinstance(init, MethodInit) and isinstance(base.init, MethodInit):
        # A matrix that gives a few numbers must shrink faster, or its transpose would dominate the backward pass.
        divisor = inputs if spec.role in ("router", "head") else math.sqrt(inputs)
        init = init.with_deviation(spec.shape, base.init.deviation(base.shape) / divisor)
    return replace(spec, init=init, base=base.sharding, growth=Growth(inputs, outputs))

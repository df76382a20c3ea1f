"""Causal attention, with grouped heads, a sliding window, ALiBi and document boundaries."""

from typing import Any

from megatron_lite.kernels.attention import reference
from megatron_lite.kernels.backend import Backend, Example, Operation, late


def _example(draw: Example) -> dict[str, Any]:
    heads, kv_heads, head_size = 4, draw.need("example_kv_heads", 2), draw.need("head_size", 32)
    keys = draw.length + draw.need("cached_keys", 0)
    return {
        "q": draw.normal(draw.batch, draw.length, heads, head_size),
        "k": draw.normal(draw.batch, keys, kv_heads, 2 * head_size)[..., head_size:],
        "v": draw.normal(draw.batch, keys, kv_heads, draw.need("value_head_size") or head_size),
        "scale": head_size**-0.5,
        # The real window would be longer than the example, and so go untested.
        "window": min(draw.need("window"), keys // 3) if draw.need("window") is not None else None,
        "alibi_slopes": draw.constant(heads).abs() / 8 if draw.need("alibi") else None,
        "dropout": 0.0,
        "documents": draw.documents(keys),
    }


OPERATION = Operation(
    "attention", reference.attention, (Backend("sdpa", late("attention.sdpa", "attention"), plain=True),), _example
)

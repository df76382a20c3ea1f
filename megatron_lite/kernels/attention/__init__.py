"""Causal attention, with grouped heads, a sliding window, ALiBi and document boundaries."""

from typing import Any

from megatron_lite.kernels.attention import reference
from megatron_lite.kernels.backend import (
    Backend,
    Example,
    Limit,
    Operation,
    Request,
    capability,
    late,
    numba_backend,
    only_16_bits,
    triton_backend,
    vendor_backend,
    within,
    without,
)


def _head_sizes_up_to(largest: int) -> tuple[Limit, Limit]:
    return within("head_size", 1, largest, "head size"), within("value_head_size", 1, largest, "head size")


def _needs_a_mask(request: Request) -> str | None:
    is_masked = request.documents or request.need("window") is not None or request.need("alibi")
    return None if is_masked else "is not needed for plain causal attention"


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


_AMPERE = capability(8, "an Ampere GPU or newer")
_NO_ALIBI, _NO_DROPOUT = without("alibi", "ALiBi"), without("dropout", "dropout")

OPERATION = Operation(
    "attention",
    reference.attention,
    (
        vendor_backend(
            "flash_attn_4",
            "flash_attn.cute.cache_utils",
            "flash-attn-4",
            late("attention.varlen", "attention", library="flash_attn_4"),
            only_16_bits,
            _NO_ALIBI,
            _NO_DROPOUT,
            *_head_sizes_up_to(256),
            capability(9, "a Hopper GPU or newer"),
        ),
        vendor_backend(
            "flash_attn_2",
            "flash_attn.flash_attn_interface",
            "flash-attn",
            late("attention.varlen", "attention", library="flash_attn_2"),
            only_16_bits,
            *_head_sizes_up_to(256),
            _AMPERE,
        ),
        Backend(
            "torch_varlen",
            late("attention.varlen", "attention", library="torch_varlen"),
            "cuda",
            (_needs_a_mask, only_16_bits, _NO_ALIBI, *_head_sizes_up_to(256), _AMPERE),
            plain=True,
        ),
        triton_backend(
            late("attention.fused", "attention"),
            _needs_a_mask,
            _NO_DROPOUT,
            *_head_sizes_up_to(128),
            _AMPERE,
            plain=True,
        ),
        numba_backend(late("attention.tiled", "attention"), _NO_DROPOUT, plain=True),
        Backend("sdpa", late("attention.sdpa", "attention"), plain=True),
    ),
    _example,
)

"""The vendors' packages as far as they can run on a CPU, built from their published source.

A call is bound to the real function's signature, put through the checks that its C++ makes, and then answered by the
package's own reference.
"""

import __future__

import ast
import inspect
import itertools
import math
import sys
import typing
from types import SimpleNamespace
from unittest import mock

import einops
import numpy as np
import torch

from tests.kernels import cases
from tests.kernels.fetch_vendor_sources import FOLDER


def definitions(path):
    """A file's top-level functions, without the imports that need CUDA."""
    tree = ast.parse((FOLDER / path).read_text())
    tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list]
    names = {"torch": torch, "F": torch.nn.functional, "math": math, "Optional": typing.Optional}
    names |= {"rearrange": einops.rearrange, "repeat": einops.repeat}
    exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), names)
    return names


def with_signature_of(public, stand_in):
    """Binds a call as `public` would, with its defaults, and hands the arguments over by name."""

    def call(*arguments, **options):
        bound = inspect.signature(public).bind(*arguments, **options)
        bound.apply_defaults()
        return stand_in(**bound.arguments)

    return call


def accepted_by(function, arguments):
    return function(**{name: arguments[name] for name in inspect.signature(function).parameters if name in arguments})


def causal_conv1d():
    source = definitions("causal_conv1d/causal_conv1d/causal_conv1d_interface.py")

    def convolve(**given):
        x, weight, bias, documents = (given[name] for name in ("x", "weight", "bias", "seq_idx"))
        assert x.stride(1) == 1
        assert x.shape[1] % 8 == x.stride(0) % 8 == x.stride(2) % 8 == x.storage_offset() % 8 == 0
        assert 2 <= weight.shape[1] <= 4
        assert bias is None or bias.dtype == weight.dtype
        assert documents is None or documents.dtype == torch.int32
        return source["causal_conv1d_ref"](**given)

    return {"causal_conv1d": SimpleNamespace(causal_conv1d_fn=with_signature_of(source["causal_conv1d_fn"], convolve))}


def mamba_ssm():
    source = definitions("mamba_ssm/mamba_ssm/ops/selective_scan_interface.py")

    def scan(**given):
        assert {given[name].dtype for name in ("A", "D", "delta_bias")} == {torch.float32}
        assert len({given[name].dtype for name in ("u", "delta", "B", "C", "z")}) == 1
        return source["selective_scan_ref"](**given)

    source["selective_scan_fn"] = with_signature_of(source["selective_scan_fn"], scan)
    source["causal_conv1d_fn"] = definitions("causal_conv1d/causal_conv1d/causal_conv1d_interface.py")[
        "causal_conv1d_ref"
    ]
    inner = with_signature_of(source["mamba_inner_fn"], lambda **given: accepted_by(source["mamba_inner_ref"], given))

    ssd = definitions("mamba_ssm/mamba_ssm/ops/triton/ssd_combined.py")
    for part in ("chunk_state", "state_passing", "chunk_scan"):
        ssd[f"{part}_ref"] = definitions(f"mamba_ssm/mamba_ssm/ops/triton/ssd_{part}.py")[f"{part}_ref"]

    def one_document(given, row, tokens):
        # The package's reference takes no documents, and only whole chunks.
        sequences = {name: given[name][row : row + 1, tokens] for name in ("x", "dt", "B", "C")}
        return accepted_by(ssd["ssd_chunk_scan_combined_ref"], given | sequences | {"chunk_size": int(tokens.sum())})

    def chunk_scan(**given):
        documents = torch.zeros(given["x"].shape[:2]).int() if given["seq_idx"] is None else given["seq_idx"]
        assert documents.dtype == torch.int32
        rows = [[one_document(given, b, row == number) for number in row.unique()] for b, row in enumerate(documents)]
        return torch.cat([torch.cat(row, 1) for row in rows])

    return {
        "mamba_ssm.ops.selective_scan_interface": SimpleNamespace(
            selective_scan_fn=source["selective_scan_fn"], mamba_inner_fn=inner
        ),
        "mamba_ssm.ops.triton.ssd_combined": SimpleNamespace(
            mamba_chunk_scan_combined=with_signature_of(ssd["mamba_chunk_scan_combined"], chunk_scan)
        ),
    }


def _each_sequence(attend, q, k, v, offsets, longest):
    assert offsets.dtype == torch.int32
    assert offsets.diff().max() <= longest
    spans = itertools.pairwise(offsets.tolist())
    return torch.cat([attend(*(each[None, start:end] for each in (q, k, v)))[0] for start, end in spans])


def _flash_module(interface, attend, wrap):
    def dense(q, k, v, **given):
        return wrap(attend(q, k, v, given))

    def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **given):
        assert cu_seqlens_q.equal(cu_seqlens_k)
        longest = min(max_seqlen_q, max_seqlen_k)
        return wrap(_each_sequence(lambda *qkv: attend(*qkv, given), q, k, v, cu_seqlens_q, longest))

    return SimpleNamespace(
        flash_attn_func=with_signature_of(interface["flash_attn_func"], dense),
        flash_attn_varlen_func=with_signature_of(interface["flash_attn_varlen_func"], packed),
    )


def _with_scale(q, scale):
    """The references always divide by the root of the head size."""
    return q.float() * scale * q.shape[-1] ** 0.5


def flash_attn():
    tests = definitions("flash_attn/tests/test_flash_attn.py")
    testing = definitions("flash_attn_4/flash_attn/cute/testing.py")

    def version_2(q, k, v, given):
        assert q.shape[-1] == v.shape[-1]
        slopes, bias = given["alibi_slopes"], None
        if slopes is not None:
            assert slopes.dtype == torch.float32
            bias = tests["attn_bias_from_alibi_slopes"](slopes[None], q.shape[1], k.shape[1], causal=given["causal"])
        inputs = {"q": _with_scale(q, given["softmax_scale"]), "k": k, "v": v, "attn_bias": bias}
        return accepted_by(tests["attention_ref"], given | inputs)[0].to(q.dtype)

    def version_4(q, k, v, given):
        inputs = {"q": _with_scale(q, given["softmax_scale"]), "k": k, "v": v}
        return accepted_by(testing["attention_ref"], given | inputs)[0].to(q.dtype)

    return {
        "flash_attn": _flash_module(
            definitions("flash_attn/flash_attn/flash_attn_interface.py"), version_2, lambda y: y
        ),
        "flash_attn.cute": _flash_module(
            definitions("flash_attn_4/flash_attn/cute/interface.py"), version_4, lambda y: (y, None)
        ),
    }


def torch_varlen():
    """PyTorch's copy of FlashAttention 2, which has no reference of its own."""
    from torch.nn.attention.varlen import varlen_attn

    reference = definitions("flash_attn/tests/test_flash_attn.py")["attention_ref"]

    def packed(query, key, value, cu_seq_q, max_q, scale, window_size, enable_gqa, **_):
        assert enable_gqa or query.shape[1] == key.shape[1]
        causal = window_size == (-1, 0)

        def attend(q, k, v):
            return reference(_with_scale(q, scale), k, v, causal=causal, window_size=window_size)[0].to(q.dtype)

        return _each_sequence(attend, query, key, value, cu_seq_q, max_q)

    return {"torch.nn.attention.varlen": SimpleNamespace(varlen_attn=with_signature_of(varlen_attn, packed))}


def errors_of_liger(operation, case):
    """Liger is all Triton, so its real kernels run in the interpreter."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    sys.path.append(str(FOLDER / "liger_kernel"))
    libdevice.rsqrt = lambda x: tl.rsqrt(x)  # CUDA's own is not there to call
    convert = interpreter._implicit_cvt

    def as_on_a_gpu(argument):  # the interpreter leaves a float argument a Python float
        if not isinstance(argument, float):
            return convert(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    with mock.patch.object(interpreter, "_implicit_cvt", as_on_a_gpu):
        return cases.errors_in_case(operation, "liger", case)

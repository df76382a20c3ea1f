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
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import einops
import numpy as np
import torch

from tests.kernels import cases
from tests.kernels.fetch_vendor_sources import FOLDER


def definitions(path, decorated=False):
    """A file's top-level functions, without the imports that need CUDA."""
    tree = ast.parse((FOLDER / path).read_text())
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    tree.body = [node for node in functions if decorated or not node.decorator_list]
    for node in tree.body:
        node.decorator_list = []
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


class _Varlen:
    """A variable-length kernel and its gradient, from a reference for whole rows. `given` has the other arguments."""

    def __init__(self, attend, random_dtype=torch.int64):
        self.attend, self.random_state = attend, torch.tensor([7, 9]).view(random_dtype)

    def forward(self, q, k, v, offsets, key_offsets, longest, longest_keys, given):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and offsets.equal(key_offsets)
        assert offsets[0] == 0 and offsets[-1] == len(q)
        assert offsets.diff().min() > 0, "an empty sequence costs thread blocks"
        assert max(2, offsets.diff().max()) == longest == longest_keys
        assert q.stride(2) == k.stride(2) == v.stride(2) == 1
        spans = itertools.pairwise(offsets.tolist())
        output = torch.cat([self.attend(*(each[None, a:b] for each in (q, k, v)), given)[0] for a, b in spans])
        return output, output.float().sum(2).T.contiguous()  # in place of the logsumexp, which only comes back to us

    def backward(self, grad, q, k, v, output, logsumexp, *others):
        def differentiate():
            inputs = [each.detach().requires_grad_() for each in (q, k, v)]
            again = self.forward(*inputs, *others)
            assert again[0].equal(output) and again[1].equal(logsumexp)
            return torch.autograd.grad(again[0], inputs, grad)

        with ThreadPoolExecutor(1) as thread:  # inside an operator, this thread records no gradients
            return thread.submit(differentiate).result()


def _with_scale(q, scale):
    """The references always divide by the root of the head size."""
    return q.float() * scale * q.shape[-1] ** 0.5


def _values(given, names):
    return [given[name] for name in names.split()]


def _with_window(given):
    return given | {"window_size": (given["window_size_left"], given["window_size_right"])}


_SEQUENCES = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"


def _version_2():
    tests = definitions("flash_attn/tests/test_flash_attn.py")

    def attend(q, k, v, given):
        assert q.shape[-1] == v.shape[-1]
        slopes, bias = given.get("alibi_slopes"), None
        if slopes is not None:
            assert slopes.dtype == torch.float32
            bias = tests["attn_bias_from_alibi_slopes"](slopes[None], q.shape[1], k.shape[1], causal=given["causal"])
        inputs = {"q": _with_scale(q, given["softmax_scale"]), "k": k, "v": v, "attn_bias": bias}
        return accepted_by(tests["attention_ref"], given | inputs)[0].to(q.dtype)

    return attend


def flash_attn_2():
    source, varlen = definitions("flash_attn/flash_attn/flash_attn_interface.py", decorated=True), _Varlen(_version_2())

    def forward(**given):
        return *varlen.forward(*_values(given, f"q k v {_SEQUENCES}"), _with_window(given)), None, varlen.random_state

    def backward(**given):
        assert given["rng_state"].equal(varlen.random_state)
        gradients = varlen.backward(*_values(given, f"dout q k v out softmax_lse {_SEQUENCES}"), _with_window(given))
        for target, gradient in zip(_values(given, "dq dk dv"), gradients, strict=True):
            target.copy_(gradient)

    def dense(q, k, v, **given):
        return varlen.attend(q, k, v, given)

    names = {"flash_attn_func": dense, "_flash_attn_varlen_forward": forward, "_flash_attn_varlen_backward": backward}
    module = SimpleNamespace(**{name: with_signature_of(source[name], each) for name, each in names.items()})
    return {"flash_attn": module, "flash_attn.flash_attn_interface": module}


def flash_attn_4():
    source = definitions("flash_attn_4/flash_attn/cute/interface.py")
    reference = definitions("flash_attn_4/flash_attn/cute/testing.py")["attention_ref"]

    def attend(q, k, v, given):
        inputs = {"q": _with_scale(q, given["softmax_scale"]), "k": k, "v": v}
        return accepted_by(reference, given | inputs | {"softcap": given["softcap"] or 0.0, "return_lse": False})[0].to(
            q.dtype
        )

    def forward(**given):
        output, logsumexp = _Varlen(attend).forward(*_values(given, f"q k v {_SEQUENCES}"), _with_window(given))
        return output, logsumexp if given["return_lse"] else None, None, None, None

    def backward(**given):
        return _Varlen(attend).backward(*_values(given, f"dout q k v out lse {_SEQUENCES}"), _with_window(given))

    def dense(q, k, v, **given):
        return attend(q, k, v, given), None

    names = {"flash_attn_func": dense, "_flash_attn_fwd": forward, "_flash_attn_bwd": backward}
    module = SimpleNamespace(**{name: with_signature_of(source[name], each) for name, each in names.items()})
    return {"flash_attn.cute": module, "flash_attn.cute.interface": module}


def torch_varlen():
    """PyTorch's copy of FlashAttention 2, as CPU kernels of its operators that take only the arguments of torch 2.11.

    That release's `varlen_attn` has no `enable_gqa`, so the module is out of bounds.
    """
    varlen = _Varlen(_version_2(), torch.uint64)

    def options(dropout_p, causal, *, scale, window_size_left, window_size_right):
        window = (window_size_left, window_size_right)
        return {"dropout_p": dropout_p, "causal": causal, "softmax_scale": scale, "window_size": window}

    def forward(*given, **named):
        *tensors_and_lengths, dropout_p, causal, debug = given
        assert not debug
        results = varlen.forward(*tensors_and_lengths, options(dropout_p, causal, **named))
        return *results, varlen.random_state.clone(), torch.empty(0), torch.empty(0)

    def backward(*given, **named):
        *tensors_and_lengths, dropout_p, causal, random_state, _unused = given
        assert random_state.dtype == torch.uint64 and random_state.tolist() == varlen.random_state.tolist()
        return varlen.backward(*tensors_and_lengths, options(dropout_p, causal, **named))

    library = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return {"torch.nn.attention.varlen": SimpleNamespace(library=library)}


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

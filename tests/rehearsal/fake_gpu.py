"""A GPU that is not there: CUDA tensors have shapes, strides and dtypes but no values, and arrive on the host as 0.

Entering `fake_gpu` changes PyTorch for the rest of the process, so tests do it in one of their own.
"""

import ctypes
import hashlib
import os
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

from megatron_lite.utils.files import cache_folder

DEVICE = torch.device("cuda", 0)
CARD = SimpleNamespace(name="NVIDIA H100 80GB HBM3", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)

aten = torch.ops.aten


class HostSynchronization(AssertionError):
    """The host would wait for the GPU, which then idles until the next launch."""


class FakeGpu:
    def __init__(self):
        # Not a subclass, for which higher-order operators would have no rules.
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._on_fakes, self.mode.dispatch = self.mode.dispatch, self._dispatch
        self._may_wait, self._within_pytorch = True, False

    @contextmanager
    def without_waiting(self):
        with mock.patch.object(self, "_may_wait", False):
            yield

    def _dispatch(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._within_pytorch or operator.namespace == "prim":
            return self._on_fakes(operator, types, args, kwargs)
        if operator.name().startswith("auto_functionalized"):
            with self.mode:  # how a compiled graph calls an operation that writes to its arguments
                return operator.py_kernels[torch.DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        if operator.name().startswith("aten::to."):  # whole only inside a custom operation, where it would hide a copy
            with self.mode:
                return operator.decompose(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        if not any(isinstance(each, FakeTensor) or _is_gpu(each) for each in leaves):
            return operator(*args, **kwargs)
        if not self._may_wait and _waits(operator, args, kwargs):
            raise HostSynchronization(f"{operator} makes the host wait for the GPU")
        self._within_pytorch = True
        try:
            declared = self._on_fakes(operator, types, args, kwargs)
        finally:
            self._within_pytorch = False
        if operator.namespace == "megatron_lite":
            # So far only its shape function has run. The launches are in its body.
            with self.mode, torch.no_grad():
                actual = OPDEFS[operator.name()]._init_fn(*args, **kwargs)
            assert _layouts(actual) == _layouts(declared), f"{operator} returns {_layouts(actual)}, not as it declares"
            _check_not_aliased(operator, actual, leaves)
            return actual
        if operator is aten._to_copy.default and declared.is_cpu:
            return torch.zeros(declared.shape, dtype=declared.dtype)
        return declared

    def allocate(self, model, dtype):
        """As `LanguageModel.allocate`, which cannot put fake data into a real parameter."""
        new = {}
        for name, weight in model.weights.items():
            spec = model.specs[name]
            shape, own_dtype = spec.sharding.local_shape(model.tp.size), torch.float32 if spec.fp32 else dtype
            values = torch.empty(shape, dtype=own_dtype, device=DEVICE)
            model.weights[name] = new[weight] = nn.Parameter(values, weight.requires_grad)
        for module in model.modules():
            module._parameters.update({name: new[each] for name, each in module.named_parameters(recurse=False)})
            module._buffers.update({name: each.to(DEVICE) for name, each in module.named_buffers(recurse=False)})


def _is_gpu(value):
    return isinstance(value, torch.device) and value.type == "cuda"


def _waits(operator, args, kwargs):
    """Beside these, a fake tensor itself refuses whatever needs its values, such as `nonzero` and `unique`."""
    if operator is aten._to_copy.default:
        source, target = args[0].device, kwargs.get("device") or args[0].device
        return source.type != target.type and (source.type == "cuda" or not kwargs.get("non_blocking"))
    if operator is aten.copy_.default:
        return args[0].is_cuda != args[1].is_cuda and (args[1].is_cuda or not any(args[2:]))
    if operator in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    return torch.Tag.data_dependent_output in getattr(operator, "tags", ())


def _layouts(results):
    """What Inductor asserts of a custom operation's results. The stride of an axis of size 1 means nothing."""
    tensors = [each for each in tree_leaves(results) if isinstance(each, Tensor)]
    return [
        (each.dtype, [(size, stride * (size > 1)) for size, stride in zip(each.shape, each.stride(), strict=True)])
        for each in tensors
    ]


def _check_not_aliased(operator, results, arguments):
    inputs, outputs = (
        [each.untyped_storage()._cdata for each in tree_leaves(values) if isinstance(each, Tensor)]
        for values in (arguments, results)
    )
    assert len(set(outputs) - set(inputs)) == len(outputs), f"{operator} returns a view of an input or another result"


def _fused_attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """A CPU build of PyTorch knows no fused CUDA kernel to choose, and would build all the scores."""
    if attn_mask is None and q.dtype != torch.float32:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    assert q.shape[1] == k.shape[1], "no fused kernel takes grouped heads together with a mask or fp32"
    if attn_mask is not None:
        bias = attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, q.new_zeros(()), -torch.inf)
        attn_mask = bias.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


@cache
def _prepare_pytorch():
    assert not torch.cuda.is_available(), "hide the real GPUs, with an empty CUDA_VISIBLE_DEVICES"
    source, root = Path(__file__).with_name("absent_gpu.cpp"), Path(torch.__file__).parent
    version = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    if not (built := cache_folder() / f"absent-gpu-{version}.so").exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        partial = built.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", source, *flags, "-o", partial], check=True)
        partial.replace(built)
    ctypes.CDLL(built).install()
    library = torch.library.Library("aten", "IMPL")
    for key in ("AutogradCUDA", "CUDA"):
        library.impl("scaled_dot_product_attention", _fused_attention, key)
    return library  # its registrations last as long as it does


@contextmanager
def fake_gpu():
    _prepare_pytorch()
    answers = {
        "get_device_properties": lambda device=None: CARD,
        "current_device": lambda: 0,
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
        "_lazy_init": lambda: None,
        "synchronize": lambda device=None: torch.zeros((), device=DEVICE).cpu(),
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda device=None: torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": lambda state, device=None: None,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **answers))
        stack.enter_context(mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(torch._functorch.config.patch(graphsafe_rng_functionalization=False))  # needs a generator
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        gpu = FakeGpu()
        stack.enter_context(gpu.mode)
        yield gpu

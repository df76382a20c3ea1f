"""Boundaries travel with the batch, and attention needs neither a mask nor a value from the device."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_lite.config.model import ModelConfig
from megatron_lite.config.optimization import LossConfig
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.data.samples import Rows
from megatron_lite.kernels import KernelSelector
from megatron_lite.kernels.attention import sdpa
from megatron_lite.model import Build, LanguageModel
from megatron_lite.training.batches import BatchLoader
from megatron_lite.training.objectives import Objective
from tests.kernels.cases import backend_named, example, request_for
from tests.model.building import SMALL, build, relative_error

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
LENGTHS = [[[96], [96]], [[1, 70, 25], [95, 1]], [[3] * 32, [40, 56]]]
"""Of the documents in each row of three micro-batches."""


def micro_batches(device):
    def rows(start, count):
        tokens = np.random.RandomState(start).randint(97, size=(count, 97))
        documents = [np.arange(len(row), dtype=np.int32).repeat(row) for row in LENGTHS[start // count]]
        return Rows(tokens, tokens[:, 1:].copy(), np.stack(documents))

    objective = Objective(SimpleNamespace(loss=LossConfig(document_masking=True)))
    loader = BatchLoader(SimpleNamespace(rows=rows), BatchSizes(2, 3, 1, 96), objective, 0, 0, torch.device(device))
    return loader.to_device(loader.load(0))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.cudnn_allowed = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        self.cudnn_allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return operator(*args, **kwargs or {})


def test_a_batch_carries_its_cumulative_lengths():
    for (_, context), rows in zip(micro_batches("cpu"), LENGTHS, strict=True):
        lengths, (offsets, extent) = [*rows[0], *rows[1]], context.packing
        assert extent.tolist() == [len(lengths), max(lengths)]
        assert offsets[: len(lengths) + 1].tolist() == [0, *itertools.accumulate(lengths)]
        assert offsets.shape == (193,) and offsets.dtype == torch.int32


def test_attention_takes_them_as_they_are():
    attend = build(documents=True).blocks["0"].attention.core
    attend.kernel, q = backend_named("attention", "torch_varlen").load(), torch.empty(2, 96, 4, 8, device="meta")
    context = micro_batches("meta")[1].context
    with Operators() as seen:
        attend(q, q, q, context)
    assert [name for name in seen.names if name != "aten::alias"] == ["megatron_lite::varlen_attention"]


@pytest.mark.parametrize(("queries", "training", "allowed"), [(8, True, True), (8, False, False), (1, True, False)])
def test_cudnn_which_plans_for_each_shape_is_kept_for_training(queries, training, allowed):
    k = torch.empty(1, 8, 2, 8, device="meta")
    with torch.set_grad_enabled(training), Operators() as seen:
        sdpa.attention(k[:, -queries:], k, k, scale=1.0)
    during = {flag for name, flag in zip(seen.names, seen.cudnn_allowed, strict=True) if "softmax" in name}
    assert during == {allowed} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.gpu
@needs_a_gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("dtype", "keys"),
    [
        (torch.bfloat16, {"num_kv_heads": 2}),
        (torch.float16, {"sliding_window_width": 20}),
        (torch.bfloat16, {"pos_emb": "alibi"}),
        (torch.float32, {"num_kv_heads": 1}),
    ],
)
def test_on_a_gpu_masked_training_never_waits_or_recompiles(dtype, keys, compiled):
    keys = keys | {"hidden_size": 128, "attention_config": ["flash"] * 2, "init_method_std": 0.05}
    device, exact = torch.device("cuda"), build(documents=True, **keys)
    kernels = KernelSelector(device, dtype, documents=True, compiled=compiled)
    model = LanguageModel(Build(ModelConfig.from_keys(SMALL | keys), kernels))
    model.allocate(device, dtype)
    model.fill(exact.weights.__getitem__)
    assert {each.backend for each in kernels.choices if each.operation == "attention"}.isdisjoint({"sdpa", "reference"})
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    for block in model.blocks.values() if compiled else ():
        block.forward = torch.compile(block.forward, fullgraph=True)

    for index, (ours, theirs) in enumerate(zip(micro_batches(device), micro_batches("cpu"), strict=True)):
        torch.cuda.set_sync_debug_mode("error" if index else "default")  # the first one compiles
        try:
            (stream := model.transform(*ours)).square().sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        (expected := exact.transform(*theirs)).square().sum().backward()
        assert relative_error(stream.float().cpu(), expected) < 0.03
    name = "blocks.0.attention.qkv.weight"
    assert relative_error(model.weights[name].grad.float().cpu(), exact.weights[name].grad) < 0.05
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == compiled


@pytest.mark.gpu
@needs_a_gpu
@pytest.mark.parametrize("name", ["torch_varlen", "flash_attn_2"])
def test_on_a_gpu_both_passes_drop_the_same_weights(name):
    backend = backend_named("attention", name)
    if reason := backend.refusal(request_for("attention", "bf16", "cuda")):
        pytest.skip(reason)
    arguments = example("attention", "cuda", torch.float16)
    v, output = arguments["v"], backend.load()(**arguments | {"dropout": 0.5})
    assert relative_error(output.float(), backend.load()(**arguments).float()) > 0.3
    # The output is linear in v, with the weights that were kept.
    (gradient,) = torch.autograd.grad(output, v, output.detach())
    assert (v.float() * gradient).sum().item() == pytest.approx(output.float().square().sum().item(), rel=0.01)

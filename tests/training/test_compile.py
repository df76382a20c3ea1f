"""`compile: true` gives the same run, with one graph for each type of block."""

from functools import partial

import pytest
import torch

from tests.ranks import train_each
from tests.support import on_ranks, series, train_here, write_config

pytestmark = pytest.mark.slow

EVERY_BLOCK = {
    "num_layers": 6,
    "attention_config": ["mamba", "global", "mamba2", "mla", "mamba", "global"],
    "norm": "rmsnorm",
    "activation": "swiglu",
    "ffn_hidden_size": 48,
    "mamba2_head_size": 8,
    "mamba2_state_size": 8,
    "kv_lora_rank": 8,
    "qk_rope_head_size": 4,
    "document_masking": True,
    "hidden_dropout": 0.1,
    "checkpoint_activations": True,
    "train_iters": 3,
    "train_micro_batch_size_per_gpu": 4,
}


def trace_without_generating_code(configs, graphs):
    """Generating C++ takes most of the time, and adds nothing to a test of the tracing."""
    torch.compile = partial(torch.compile, backend="aot_eager")
    train_each(configs)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


def test_every_block_type_is_one_graph_under_tensor_parallelism(tmp_path):
    keys = EVERY_BLOCK | {"model_parallel_size": 2, "sequence_parallel": True}
    configs = [write_config(tmp_path, "eager", **keys), write_config(tmp_path, "compiled", **keys, compile=True)]
    on_ranks(2, f"{__name__}:trace_without_generating_code", configs, 4)
    for name in ("train/lm_loss", "train/grad_norm"):
        assert series(tmp_path / "compiled", name) == pytest.approx(series(tmp_path / "eager", name), rel=1e-5)


def test_with_generated_code_and_zero_3(tmp_path):
    keys = {"attention_config": ["mamba"] * 2, "norm": "rmsnorm", "train_iters": 3, "zero_optimization": {"stage": 3}}
    torch._dynamo.utils.counters.clear()
    compiled, eager = train_here(tmp_path, "compiled", **keys, compile=True), train_here(tmp_path, **keys)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    for name in ("train/lm_loss", "train/grad_norm"):
        assert series(compiled, name) == pytest.approx(series(eager, name), rel=1e-5)

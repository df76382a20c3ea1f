"""`compile: true` gives the same run, with one graph for each type of block."""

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
    compile = torch.compile
    torch.compile = lambda function, options, **keys: compile(function, backend="aot_eager", **keys)
    train_each(configs)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.wide
def test_selective_checkpointing_and_float8_are_traced_with_the_block(tmp_path):
    keys = EVERY_BLOCK | {"num_layers": 2, "attention_config": ["mamba", "global"], "model_parallel_size": 2}
    keys |= {"checkpoint_selectively": True, "attention_dropout": 0.1, "ffn_hidden_size": 64}
    keys |= {"float8_recipe": "rowwise", "float8_emulate": True, "float8_filter": "*.mlp.*"}
    configs = [write_config(tmp_path, "eager", **keys), write_config(tmp_path, "compiled", **keys, compile=True)]
    on_ranks(2, f"{__name__}:trace_without_generating_code", configs, 2)
    for name in ("train/lm_loss", "train/grad_norm"):
        assert series(tmp_path / "compiled", name) == pytest.approx(series(tmp_path / "eager", name), rel=1e-4)


@pytest.mark.wide
def test_every_block_type_is_one_graph_under_tensor_parallelism(tmp_path):
    keys = EVERY_BLOCK | {"model_parallel_size": 2, "sequence_parallel": True}
    configs = [write_config(tmp_path, "eager", **keys), write_config(tmp_path, "compiled", **keys, compile=True)]
    on_ranks(2, f"{__name__}:trace_without_generating_code", configs, 4)
    for name in ("train/lm_loss", "train/grad_norm"):
        assert series(tmp_path / "compiled", name) == pytest.approx(series(tmp_path / "eager", name), rel=1e-5)


@pytest.mark.wide
def test_with_generated_code_and_zero_3(tmp_path, monkeypatch):
    from torch._inductor.graph import GraphLowering

    keys = {"attention_config": ["mamba"] * 2, "norm": "rmsnorm", "train_iters": 3, "zero_optimization": {"stage": 3}}
    settings, generate = [], GraphLowering.codegen

    def watched(graph):
        settings.append(torch._inductor.config.deterministic)
        return generate(graph)

    monkeypatch.setattr(GraphLowering, "codegen", watched)
    monkeypatch.setattr(torch._inductor.config, "fx_graph_cache", False)
    torch._dynamo.utils.counters.clear()
    compiled, eager = train_here(tmp_path, "compiled", **keys, compile=True), train_here(tmp_path, **keys)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert settings == [True, True], "neither pass may choose its kernels by timing"
    for name in ("train/lm_loss", "train/grad_norm"):
        assert series(compiled, name) == pytest.approx(series(eager, name), rel=1e-5)


def test_an_earlier_evaluation_does_not_change_the_training_graph(tmp_path, monkeypatch):
    """A resumed run does not repeat the evaluation at the start."""
    compile, shapes = torch.compile, []

    def note_shapes(graph, inputs):
        shapes.append(next(tuple(each.shape) for each in inputs if isinstance(each, torch.Tensor) and each.dim() == 2))
        assert not any(isinstance(each, torch.SymInt) for each in inputs)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda forward, options, **keys: compile(forward, backend=note_shapes, **keys)
    )
    torch._dynamo.reset()
    keys = {"num_layers": 1, "attention_config": ["global"], "eval_iters": 1, "eval_at_start": True}
    train_here(tmp_path, **keys, eval_micro_batch_size=4, train_iters=1, compile=True)
    assert shapes == [(64, 32), (32, 32)]

"""Decoding with a static cache, as one captured step that is replayed."""

from random import Random
from unittest import mock

import pytest
import torch

from megatron_lite import build_model, load_config
from megatron_lite.inference.decoding import Decoder, Prompt
from megatron_lite.inference.graphs import CudaGraphs
from megatron_lite.inference.predictor import Predictor
from megatron_lite.inference.sampling import Sampling
from megatron_lite.kernels import KernelSelector
from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.model import Build, LanguageModel, StaticCache
from megatron_lite.utils.notices import notices_so_far
from tests.inference.recorded_graphs import recorded_graphs
from tests.inference.test_decoding import MODELS, model_of
from tests.model.building import build, load, relative_error, twin_in_transformers
from tests.model.test_against_transformers import CASES
from tests.support import ROOT, TINY, python

# The third fills the model's context early, and stays in the batch beyond it.
UNEQUAL = [(1, 12), (9, 3), (29, 3), (2, 7)]
EQUAL = [(1, 20)] * 2


def prompts_of(shapes):
    return [Prompt(Random(row).choices(range(97), k=length), new, seed=row) for row, (length, new) in enumerate(shapes)]


def with_graphs(model):
    predictor = Predictor(model)
    predictor.graphs = CudaGraphs(predictor.device)
    return predictor


@torch.no_grad()
def largest_error(prompts, results, logits_of):
    """Against one pass over each whole text."""
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.tokens) == prompt.max_tokens
        expected = logits_of(torch.tensor([[*prompt.tokens, *result.tokens[:-1]]]))[0, len(prompt.tokens) - 1 :]
        errors += map(relative_error, result.logits, expected)
    return torch.tensor(errors).max()


@pytest.mark.parametrize("name", MODELS)
def test_one_captured_step_gives_every_later_token(name):
    model = model_of(name)
    for prompts in map(prompts_of, (UNEQUAL, EQUAL)):
        with recorded_graphs() as graphs:
            results = Decoder(with_graphs(model), Sampling(temperature=1), keep_logits=True)(prompts)
        assert notices_so_far() == []
        assert [graph.replays for graph in graphs] == [prompts[0].max_tokens - 2]  # after the prompt and the warm-up
        assert largest_error(prompts, results, model) < 1e-4
        growing = Decoder(Predictor(model), Sampling(temperature=1))(prompts)
        assert [each.tokens for each in results] == [each.tokens for each in growing]


@pytest.mark.parametrize("case", ["mamba unfused", "mamba2", "pythia", "llama", "mistral", "deepseek"])
def test_replayed_logits_are_transformers(case):
    model, prompts = build(documents=True, **CASES[case]).eval(), prompts_of([(2, 10), (7, 5)])
    twin, translate = twin_in_transformers(model.config)
    load(twin, translate(model.weights))
    with recorded_graphs() as graphs:
        results = Decoder(with_graphs(model), Sampling(temperature=1), keep_logits=True)(prompts)
    assert graphs[0].replays == 8
    assert largest_error(prompts, results, lambda tokens: twin.eval()(tokens).logits) < 1e-4


def reads_a_value(module, inputs, output):
    assert output.isfinite().all()


def test_a_failed_capture_gives_a_notice_and_the_same_text():
    model, prompts = model_of("hybrid"), prompts_of(UNEQUAL)
    model.blocks["3"].register_forward_hook(reads_a_value)
    decoder = Decoder(with_graphs(model), keep_logits=True)
    with recorded_graphs() as graphs:
        for _ in range(2):  # the second batch does not try
            assert largest_error(prompts, decoder(prompts), model) < 1e-4
    (message,) = notices_so_far()
    assert graphs == [] and "no CUDA graph" in message and "read a value" in message


def on_a_gpu(name, dtype):
    config = load_config([], TINY | {"seq_length": 32, "init_method_std": 0.1} | MODELS[name])
    return build_model(config, "cuda", dtype).eval(), build_model(config).eval()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-3), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu_a_real_graph_gives_the_cpus_logits(name, dtype, tolerance, monkeypatch):
    model, exact = on_a_gpu(name, dtype)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    decoder = Decoder(Predictor(model), Sampling(temperature=1), keep_logits=True)
    for prompts in map(prompts_of, (UNEQUAL, EQUAL)):
        assert largest_error(prompts, decoder(prompts), exact) < tolerance
    assert decoder.predictor.graphs.obstacle is None and len(replays) == 10 + 18


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_no_step_goes_through_cudnn():
    model, _ = on_a_gpu("grouped heads", torch.bfloat16)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Decoder(Predictor(model), recompute=True)(prompts_of(EQUAL))
    attention = {event.name for event in profile.events() if "_scaled_dot_product_" in event.name}
    assert attention and not any("cudnn" in name for name in attention)


def rehearse_steps():
    from tests.rehearsal.fake_gpu import DEVICE
    from tests.rehearsal.runs import rehearsal

    with rehearsal(capabilities=(90,)) as (gpu, binaries):
        for name in ("hybrid", "alibi", "learned"):
            config = load_config([], TINY | {"padded_vocab_size": 512, "hidden_size": 64} | MODELS[name]).model
            kernels = KernelSelector(DEVICE, torch.bfloat16, documents=True)
            model = LanguageModel(Build(config, kernels, fusion=True)).eval()
            gpu.allocate(model, torch.bfloat16)
            cache, tokens = StaticCache(capacity=16), torch.zeros(2, 5, dtype=torch.long, device=DEVICE)
            documents = torch.zeros(2, 16, dtype=torch.int32, device=DEVICE)
            packing = PackedSequences(documents.new_empty(11), torch.tensor([2, 5]))  # the prompt's pass would read it
            with torch.no_grad(), mock.patch.object(PackedSequences, "of", return_value=packing):
                model(tokens, documents, cache)
                with gpu.without_waiting():
                    assert model(tokens[:, :1], documents, cache).shape == (2, 1, 512)
    assert any(each.kernel.startswith("selective_scan") for each in binaries.values())


@pytest.mark.slow
@pytest.mark.wide
def test_a_step_on_the_gpus_own_kernels_never_waits_for_it():
    pytest.importorskip("triton")
    # Not forked: autograd counts the GPUs at its first backward pass, which the fork server has run.
    python("-c", f"from {__name__} import rehearse_steps; rehearse_steps()", cwd=ROOT)

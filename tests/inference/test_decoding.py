from collections import Counter
from itertools import pairwise
from random import Random

import pytest
import torch
import transformers as hf

from megatron_lite import DecodingCache, build_model, load_config
from megatron_lite.inference.decoding import Decoder, Prompt
from megatron_lite.inference.predictor import Predictor, batches_by_length
from megatron_lite.inference.sampling import Sampling
from tests.support import TINY

MAMBA2 = {"mamba2_head_size": 8, "mamba2_state_size": 8, "mamba2_groups": 2, "mamba2_chunk_size": 4}
MLA = {"kv_lora_rank": 12, "qk_rope_head_size": 4, "q_lora_rank": 8}
MODELS = {
    "grouped heads": {"attention_config": ["global", "flash"], "num_kv_heads": 2, "qk_norm": "head"},
    "window": {"attention_config": None, "sliding_window_width": 3, "rotary_pairing": "adjacent"},
    "alibi": {"attention_config": None, "pos_emb": "alibi"},
    "learned": {"pos_emb": "learned"},
    "sinusoidal": {"pos_emb": "sinusoidal"},
    "mla": MLA | {"attention_config": ["mla"] * 2},
    "mamba": {"attention_config": ["mamba"] * 2},
    "mamba with biases": {"attention_config": ["mamba"] * 2, "mamba_use_bias_in_linears": True},
    "mamba2": MAMBA2 | {"attention_config": ["mamba2"] * 2},
    "hybrid": MAMBA2 | MLA | {"num_layers": 4, "attention_config": ["mamba2", "mla", "mamba", "flash"]},
}


def model_of(name):
    return build_model(load_config([], TINY | {"seq_length": 32, "init_method_std": 0.3} | MODELS[name])).eval()


@pytest.mark.parametrize("name", MODELS)
def test_cached_decoding_of_unequal_prompts_equals_one_pass_over_each_text(name):
    model = model_of(name)
    shapes = [(1, 12), (9, 3), (2, 7), (11, 9)]
    prompts = [Prompt(Random(length).choices(range(500), k=length), new, seed=new) for length, new in shapes]
    cached = Decoder(Predictor(model), Sampling(temperature=1), keep_logits=True)(prompts)
    for prompt, result in zip(prompts, cached, strict=True):
        assert len(result.tokens) == prompt.max_tokens
        expected = model(torch.tensor([[*prompt.tokens, *result.tokens]]))[0, len(prompt.tokens) - 1 : -1]
        torch.testing.assert_close(torch.stack(result.logits), expected.detach(), atol=2e-4, rtol=1e-4)
    alone = Decoder(Predictor(model, batch_tokens=1), Sampling(temperature=1), recompute=True)(prompts)
    assert [each.tokens for each in alone] == [each.tokens for each in cached]


@torch.no_grad()
def test_a_document_may_start_at_any_token_that_a_cache_is_given():
    model, cache, tokens = model_of("hybrid"), DecodingCache(), torch.arange(20).view(2, 10)
    documents = torch.tensor([[0, 0, 0, 0, 1, 1, 1, 2, 2, 2], [0, 1, 1, 1, 1, 2, 2, 2, 2, 2]], dtype=torch.int32)
    parts = [model(tokens[:, start:end], documents[:, :end], cache) for start, end in pairwise([0, 1, 4, 5, 7, 10])]
    torch.testing.assert_close(torch.cat(parts, 1), model(tokens, documents), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
@torch.no_grad()
def test_mambas_state_does_not_grow(name):
    model, cache, sizes = model_of(name), DecodingCache(), []
    for length in (5, 1, 200):
        model(torch.ones(1, length, dtype=torch.long), cache=cache)
        sizes.append(sum(each.untyped_storage().nbytes() for state in cache.states.values() for each in state.values()))
    assert sizes[0] == sizes[1] == sizes[2] > 0


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.5, 0, 0), (0, 3, 0), (0, 0, 0.7), (2.0, 5, 0.8)])
def test_samples_follow_the_distribution_that_transformers_filters_give(temperature, top_k, top_p):
    logits = expected = torch.tensor([[0.3, 2.0, -1.0, 1.1, 0.0, 1.5, -0.2]])
    filters = [hf.TemperatureLogitsWarper(temperature or 1.0), hf.TopKLogitsWarper(top_k or 7)]
    for each in (*filters, hf.TopPLogitsWarper(top_p or 1.0)):
        expected = each(None, expected)
    draws, expected = 20_000, expected.softmax(-1)[0]
    counts = Counter(Sampling(temperature, top_k, top_p).choose(logits.expand(draws, -1), [Random(0)] * draws).tolist())
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / draws for token in range(7)] == pytest.approx(expected.tolist(), abs=0.01)


def test_extreme_settings_are_greedy():
    logits = torch.tensor([[1000.0, 1002.0, -torch.inf]])
    for sampling in (Sampling(), Sampling(1e-300), Sampling(top_k=1), Sampling(top_p=1e-9), Sampling(1e-3, top_k=99)):
        assert sampling.choose(logits, [Random(0)]).tolist() == [1]


def test_batches_hold_similar_lengths_within_the_budget():
    assert batches_by_length([2, 30, 5, 4, 2, 2], batch_tokens=10) == [[1], [2, 3], [0, 4, 5]]
    assert batches_by_length([2, 3, 2], batch_tokens=10, equal=True) == [[1], [0, 2]]

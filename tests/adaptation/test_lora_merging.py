"""A model with adapters computes what its merged weights do."""

import pytest
import torch
import transformers

from megatron_lite.checkpoint import WEIGHT, Checkpoint, Description, NamedShard, write_checkpoint
from megatron_lite.checkpoint.model import plain_model, stored_model
from megatron_lite.config.adaptation import AdaptationConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.kernels import KernelSelector
from megatron_lite.model import Build, Context, DecodingCache, LanguageModel
from megatron_lite.model.adaptation import adapt, trained_count
from megatron_lite.parallel.sharding import Shard

CPU = torch.device("cpu")
TOKENS = torch.arange(24).view(2, 12) * 7 % 100
ATTENTION = ["query", "key", "value", "projection", "mlp", "head"]


def with_adapters(config, folder, stored=None, **lora):
    """A model whose adapters are not zero, which is also saved in `folder`."""
    adaptation = AdaptationConfig(lora={"rank": 3, "alpha": 6} | lora)
    build = Build(config, KernelSelector(CPU, torch.float32), fusion=True)
    model = adapt(LanguageModel(build), adaptation)
    model.allocate(CPU, torch.float32)
    model.fill(lambda name: stored(name) if stored and ".lora." not in name else model.initial_values(name, 1))
    for name, weight in model.weights.items():
        if name.endswith(".B"):
            torch.nn.init.normal_(weight, std=0.1, generator=torch.Generator().manual_seed(len(name)))
    pieces = [
        NamedShard(name, WEIGHT, each.shape, Shard((0,) * each.dim(), each.data))
        for name, each in model.weights.items()
    ]
    keys = config.model_dump(mode="json") | adaptation.model_dump(mode="json")
    write_checkpoint(folder, 1, pieces, Description(keys, {}, None, {}))
    return model.eval()


def test_the_export_gives_the_adapter_models_logits_in_transformers(mistral, run, tmp_path):
    config, stored = stored_model(Checkpoint.open(mistral))
    logits = with_adapters(config, tmp_path / "lora", stored, targets=ATTENTION)(TOKENS)
    run("export", tmp_path / "lora", tmp_path / "hf", "--no-check")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(theirs(TOKENS).logits, logits, atol=2e-5, rtol=1e-4)
    assert (logits - plain_model(config, stored, CPU)(TOKENS)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("target", "changed"),
    [
        ("query", {"attention.qkv": range(32)}),
        ("key", {"attention.qkv": range(32, 48)}),
        ("value", {"attention.qkv": range(48, 64)}),
        ("projection", {"attention.out": range(32)}),
        ("mlp", {"mlp.up": range(96), "mlp.down": range(32)}),
    ],
)
def test_a_target_changes_its_own_rows(mistral, tmp_path, target, changed):
    config, stored = stored_model(Checkpoint.open(mistral))
    logits = with_adapters(config, tmp_path, stored, targets=target)(TOKENS)
    _, merged = stored_model(Checkpoint.open(tmp_path))
    differences = {name: merged(name) - stored(name) for name in Checkpoint.open(mistral).shapes}
    rows = {name: each.any(1).nonzero().flatten().tolist() for name, each in differences.items() if each.any()}
    assert rows == {f"blocks.{n}.{path}.weight": list(each) for n in (0, 1) for path, each in changed.items()}
    torch.testing.assert_close(plain_model(config, merged, CPU)(TOKENS), logits, atol=2e-5, rtol=1e-4)


def test_mamba_and_latent_attention_decode_and_merge(tmp_path):
    config = ModelConfig.with_layer_keys()(
        num_layers=3,
        attention_config=["mamba", "mla", "mamba2"],
        hidden_size=32,
        pos_emb="rotary",
        num_attention_heads=2,
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_size=4,
        mamba2_state_size=8,
        mamba2_chunk_size=8,
        padded_vocab_size=100,
        max_position_embeddings=16,
        init_method_std=0.2,
    )
    model, cache = with_adapters(config, tmp_path, targets=["mamba", "query", "key", "projection"]), DecodingCache()
    logits = model(TOKENS)
    with torch.no_grad():
        decoded = torch.cat([model(part, cache=cache) for part in TOKENS.split([10, 1, 1], dim=1)], dim=1)
    torch.testing.assert_close(decoded, logits, atol=1e-4, rtol=1e-4)
    merged = plain_model(*stored_model(Checkpoint.open(tmp_path)), CPU)
    torch.testing.assert_close(merged(TOKENS), logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_is_the_written_formula_with_dropout_that_follows_the_seed(mistral, tmp_path):
    config, stored = stored_model(Checkpoint.open(mistral))
    model = with_adapters(config, tmp_path, stored, targets="projection", dropout=0.25)
    assert trained_count(model) == 2 * 3 * (32 + 32)
    out, x = model.blocks["0"].attention.out, torch.ones(20_000, 32)
    expected = x[0] @ (out.weight + 2 * out.lora["0"].B @ out.lora["0"].A).T
    torch.testing.assert_close(out(x)[0], expected)

    def trained_on(seed):
        return model.train().transform(TOKENS, Context(TOKENS.shape, seed=torch.tensor(seed)))

    assert torch.equal(trained_on(1), trained_on(1))
    assert not torch.equal(trained_on(1), trained_on(2))
    torch.testing.assert_close(out(x).mean(0), expected, atol=0.01, rtol=0)
    variance = (2 * out.lora["0"].B @ out.lora["0"].A).square().sum(1) * 0.25 / 0.75
    torch.testing.assert_close(out(x).var(0), variance, atol=0, rtol=0.1)

"""Freezing and adapters through real training runs."""

import pytest
import torch

from megatron_lite.checkpoint import WEIGHT, Checkpoint
from megatron_lite.checkpoint.model import stored_model
from megatron_lite.utils.errors import ConfigError
from tests.support import series, train_here, train_on_ranks

MODEL = {
    "num_layers": 4,
    "attention_config": ["mamba", "global", "mla", "mamba2"],
    "activation": "swiglu",
    "ffn_hidden_size": 48,
    "kv_lora_rank": 12,
    "q_lora_rank": 8,
    "qk_rope_head_size": 4,
    "mamba2_head_size": 16,
    "mamba2_state_size": 8,
    "mamba2_chunk_size": 8,
    "no_weight_tying": True,
    "train_iters": 4,
    "train_batch_size": 4,
    "train_micro_batch_size_per_gpu": 1,
    "warmup": 0,
}
LORA = {"rank": 3, "alpha": 12, "targets": ["query", "key", "value", "projection", "mlp", "head", "mamba"]}
EMBEDDINGS = {"embedding.weight", "head.weight"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds `base`, a model without adapters, and `lora`, a run that began from it."""
    folder = tmp_path_factory.mktemp("lora")
    train_here(folder, "base", **MODEL | {"train_iters": 1, "save": folder / "base/save"})
    train_here(folder, "lora", **stage(folder, "lora", lora=LORA, checkpoint_factor=2))
    return folder


def stage(folder, name, base="base", **keys):
    return MODEL | {"load": folder / base / "save", "finetune": True, "save": folder / name / "save"} | keys


def saved(folder, name):
    return Checkpoint.open(folder / name / "save")


def changed_since(base, checkpoint):
    def stayed(name):
        now = checkpoint.read(name)
        return torch.equal(now, base.read(name).to(now.dtype))

    return {name for name in base.shapes if not stayed(name)}


def with_optimizer_state(checkpoint):
    return {name for name in checkpoint.shapes if checkpoint.kinds_of(name) != {WEIGHT}}


def assert_same_run(folder, name, reference, first=0):
    for metric in ("train/lm_loss", "train/grad_norm"):
        expected = series(folder / reference, metric)[first:]
        assert series(folder / name, metric) == pytest.approx(expected, rel=2e-4), (name, metric)


def test_only_the_embeddings_change_and_have_optimizer_state(folder):
    train_here(folder, "ends", **stage(folder, "ends", train_only_embeddings=True))
    checkpoint = saved(folder, "ends")
    assert changed_since(saved(folder, "base"), checkpoint) == with_optimizer_state(checkpoint) == EMBEDDINGS


def test_only_the_adapters_change_and_every_one_learns(folder):
    base, checkpoint = saved(folder, "base"), saved(folder, "lora")
    adapters = checkpoint.shapes.keys() - base.shapes.keys()
    assert not changed_since(base, checkpoint)
    assert with_optimizer_state(checkpoint) == adapters
    assert len(adapters) == 2 * (4 + 7 + 8 + 2 + 1)  # by block, then the head
    assert all(checkpoint.read(name, "exp_avg").any() for name in adapters)


def test_adapters_begin_as_no_change_and_the_embeddings_can_join_them(folder):
    train_here(folder, "full", **stage(folder, "full", train_iters=1))
    lora = {"rank": 2, "targets": "value", "train_embeddings": True}
    train_here(folder, "both", **stage(folder, "both", lora=lora, train_iters=1))
    assert series(folder / "lora")[0] == pytest.approx(series(folder / "full")[0], rel=1e-6)
    assert changed_since(saved(folder, "base"), saved(folder, "both")) == EMBEDDINGS


def test_a_run_with_dropout_resumes_exactly_even_if_recomputed(folder):
    keys = {"lora": LORA | {"dropout": 0.5}}
    train_here(folder, "drop", **stage(folder, "drop", **keys))
    train_here(folder, "cut", **stage(folder, "cut", exit_interval=2, **keys))
    train_here(folder, "cut", **stage(folder, "cut", checkpoint_activations=True, **keys))
    assert series(folder / "cut") == series(folder / "drop") != series(folder / "lora")


def test_a_new_stage_begins_from_the_merged_weights(folder):
    lora = {"rank": 5, "targets": "mlp"}
    train_here(folder, "next", **stage(folder, "next", base="lora", lora=lora, train_iters=1))
    (_, merged), base, checkpoint = stored_model(saved(folder, "lora")), saved(folder, "base"), saved(folder, "next")
    assert all(torch.equal(checkpoint.read(name), merged(name)) for name in base.shapes)
    assert "blocks.1.attention.qkv.weight" in changed_since(base, checkpoint)


@pytest.mark.parametrize("keys", [{}, {"train_only_embeddings": True}, {"lora": LORA | {"alpha": 1}}])
def test_a_resume_cannot_change_what_is_trained(folder, keys):
    with pytest.raises(ConfigError, match=r"trains adapters of rank 3 and scale 4 .* finetune: true"):
        train_here(folder, "other", **stage(folder, "other", base="lora", finetune=False, **keys))


@pytest.mark.slow
@pytest.mark.wide
def test_every_layout_trains_alike(folder):
    tied = {"no_weight_tying": False, "train_only_embeddings": True, "load": None, "finetune": None}
    train_here(folder, "tied", **stage(folder, "tied", **tied))
    bf16 = {"precision": "bfloat16", "force_precision": True, "train_iters": 2}
    layouts = {
        "tensor": {"model_parallel_size": 2, "zero_optimization": {"stage": 2}},
        "pipe": {"model_parallel_size": 2, "sequence_parallel": True, "pipe_parallel_size": 2},
        "zero3": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 64}},
    }
    resume = {"load": folder / "lora/save/global_step2", "finetune": False}
    runs = {name: stage(folder, name, lora=LORA, **keys) for name, keys in layouts.items()}
    runs["zero3"] |= resume
    validation = {"eval_iters": 1, "eval_interval": 2, "pack_impl": "unpacked", "lora": LORA, "train_iters": 3}
    train_here(folder, "valid", **stage(folder, "valid", **validation))
    runs["valid-pipe"] = stage(folder, "valid-pipe", **validation, **layouts["pipe"], eval_micro_batch_size=2)
    runs["tied-zero3"] = stage(folder, "tied-zero3", **tied, **layouts["zero3"])
    runs["tied-pipe"] = stage(folder, "tied-pipe", **tied, pipe_parallel_size=4)  # two stages have nothing to train
    idle = {"lora": {"rank": 2, "targets": "head"}, "pipe_parallel_size": 2}  # the first stage has nothing to train
    runs["idle"] = stage(folder, "idle", **idle, **bf16)
    train_on_ranks(4, folder, runs)

    for name in layouts:
        assert_same_run(folder, name, "lora", first=2 * (name == "zero3"))
        assert not changed_since(saved(folder, "base"), saved(folder, name))
    assert_same_run(folder, "valid-pipe", "valid")
    per_document = [series(folder / name, "validation/loss_per_document") for name in ("valid", "valid-pipe")]
    assert len(per_document[0]) == 2
    assert per_document[0] == pytest.approx(per_document[1], rel=2e-4)
    assert_same_run(folder, "tied-zero3", "tied")
    assert_same_run(folder, "tied-pipe", "tied")
    assert not changed_since(saved(folder, "base"), saved(folder, "idle"))
    assert saved(folder, "idle").read("head.lora.0.B").any()

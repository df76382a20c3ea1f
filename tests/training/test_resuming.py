"""Stopping and going on, with the same config and with another."""

import json

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from megatron_lite.training.batches import BatchLoader
from megatron_lite.utils.errors import ConfigError, UserError
from tests.support import metric_lines, run_record, series, train_here, write_corpus

DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
EVALUATION = {"eval_iters": 2, "eval_interval": 4}


def saving(folder):
    return {"save": folder / "saved", "load": folder / "saved"}


def weights(folder):
    checkpoint = Checkpoint.open(folder)
    return {name: checkpoint.read(name) for name in checkpoint.shapes}


def results(log_dir):
    return [{key: value for key, value in line.items() if "runtime/" not in key} for line in metric_lines(log_dir)]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 3}, "force_precision": True},
        {"precision": "bfloat16", "pure_bf16": True, "kahan_summation": True, "force_precision": True},
        {"zero_optimization": {"stage": 3}, "checkpoint_activations": True},
    ],
    ids=["fp32", "fp16", "pure bf16", "zero3"],
)
def test_a_resumed_run_is_bit_identical(tmp_path, keys):
    keys = keys | DROPOUT | EVALUATION
    unbroken = train_here(tmp_path, "unbroken", **keys, save=tmp_path / "whole")
    for expected_step in (4, 8, 10):
        broken = train_here(tmp_path, **keys, **saving(tmp_path), exit_interval=4)
        assert run_record(broken)["step"] == expected_step
    assert results(broken) == results(unbroken)
    assert [line["step"] for line in metric_lines(broken) if "validation/lm_loss" in line] == [4, 8, 10]
    torch.testing.assert_close(weights(tmp_path / "saved"), weights(tmp_path / "whole"), rtol=0, atol=0)
    if "fp16" in keys:
        assert None in series(broken, "train/grad_norm"), "the scale must have been too large at first"
        assert Checkpoint.open(tmp_path / "saved").read("blocks.0.mixer.A_log").dtype == torch.float32


def test_recomputation_repeats_the_dropout_masks(tmp_path):
    plain = series(train_here(tmp_path, "plain", **DROPOUT))
    assert series(train_here(tmp_path, "again", **DROPOUT, checkpoint_activations=True)) == plain
    assert series(train_here(tmp_path, "without"))[0] != plain[0]


def test_seeds(tmp_path):
    def start(name, **keys):
        log_dir = train_here(tmp_path, name, train_iters=1, extra_save_iters=0, save=tmp_path / f"{name}-saved", **keys)
        return weights(tmp_path / f"{name}-saved/global_step0")["embedding.weight"], series(log_dir)

    first, other_seed, same_weights = start("a", seed=1), start("b", seed=2), start("c", seed=2, init_seed=1)
    assert not torch.equal(first[0], other_seed[0])
    assert torch.equal(first[0], same_weights[0])
    assert first[1] != same_weights[1]


def test_a_longer_run_with_another_batch_size_reads_each_sample_once(tmp_path, monkeypatch, capsys):
    seen, to_device = [], BatchLoader.to_device

    def watch(loader, local, *arguments):
        seen.append([row for each in local.micro_batches for row in each.tokens.tolist()])
        return to_device(loader, local, *arguments)

    def batch(config, step):
        capsys.readouterr()
        assert main(["batch", str(tmp_path / config), "--step", str(step)]) == 0
        return [row[:-1] for row in json.loads(capsys.readouterr().out)]

    monkeypatch.setattr(BatchLoader, "to_device", watch)
    train_here(tmp_path, "planned")
    planned = [row for rows in seen for row in rows]
    seen.clear()
    train_here(tmp_path, **saving(tmp_path), exit_interval=4)
    longer = saving(tmp_path) | {"train_iters": 30, "train_batch_size": 12}
    with pytest.raises(ConfigError, match=r"length was 10 and is now 30.*override_lr_scheduler"):
        train_here(tmp_path, **longer)
    foreseen = batch("run.yml", 25)
    train_here(tmp_path, **longer, override_lr_scheduler=True)

    assert [len(rows) for rows in seen] == [8] * 4 + [12] * 26
    assert [row for rows in seen for row in rows][:80] == planned
    assert [foreseen, batch("run.yml", 3), batch("run.yml", 30)] == [seen[24], seen[2], seen[29]]
    assert series(tmp_path / "run", "train/learning_rate")[20] > 0


def test_the_checkpoints_schedule_can_be_kept(tmp_path):
    unbroken = train_here(tmp_path, "unbroken")
    train_here(tmp_path, **saving(tmp_path), exit_interval=5)
    resumed = train_here(tmp_path, **saving(tmp_path), lr_decay_style="constant", use_checkpoint_lr_scheduler=True)
    assert results(resumed) == results(unbroken)


def test_what_changed_is_named(tmp_path):
    train_here(tmp_path, **saving(tmp_path), exit_interval=5)
    other_data = write_corpus(tmp_path, "other.jsonl", documents=190)
    for keys, words in [
        ({"rotary_pct": 0.5, "hidden_size": 64}, "hidden_size was 32 and is now 64.*rotary_pct was 1.0"),
        ({"optimizer": {"type": "lion", "params": {"lr": 1e-2}}}, "trained with adam.*no_load_optim"),
        ({"data_path": other_data}, "allow_data_change"),
    ]:
        with pytest.raises(UserError, match=words):
            train_here(tmp_path, **saving(tmp_path) | keys)
    same = {"attention_config": ["mamba", "flash"], "num_kv_heads": 4, "data_path": write_corpus(tmp_path / "moved")}
    assert results(train_here(tmp_path, **saving(tmp_path) | same)) == results(train_here(tmp_path, "unbroken"))


def test_finetuning_can_draw_parts_anew_and_grow_the_vocabulary(tmp_path):
    train_here(tmp_path, "base", save=tmp_path / "base-saved", train_iters=3)
    keys = {"padded_vocab_size": 600, "train_iters": 1, "extra_save_iters": 0, "seed": 5}
    train_here(tmp_path, "new", **keys, save=tmp_path / "new-saved")
    keys |= {"load": tmp_path / "base-saved", "finetune": True}
    train_here(tmp_path, "mixed", **keys, save=tmp_path / "mixed-saved", reinitialize=["*.mlp.*"])

    base, new = weights(tmp_path / "base-saved"), weights(tmp_path / "new-saved/global_step0")
    expected = base | {name: tensor for name, tensor in new.items() if ".mlp." in name}
    expected["embedding.weight"] = torch.cat([base["embedding.weight"], new["embedding.weight"][514:]])
    torch.testing.assert_close(weights(tmp_path / "mixed-saved/global_step0"), expected, rtol=0, atol=0)
    with pytest.raises(ConfigError, match="matches no parameter"):
        train_here(tmp_path, "typo", **keys, reinitialize=["*.ffn.*"])


def test_the_step_where_annealing_begins_is_kept_and_can_be_extended(tmp_path):
    keys = {"lr_decay_style": "wsd", "lr_anneal_iters": 3, "warmup": 0, "checkpoint_factor": 2}
    train_here(tmp_path, **keys, **saving(tmp_path), keep_last_n_checkpoints=1)
    assert {path.name for path in (tmp_path / "saved").glob("global_step*")} == {"global_step7", "global_step10"}
    keys |= {"load": tmp_path / "saved", "iteration": 7, "train_iters": 12, "override_lr_scheduler": True}
    rates = series(train_here(tmp_path, "longer", **keys), "train/learning_rate")
    assert rates == pytest.approx([1e-2, 1e-2, 2e-2 / 3, 1e-2 / 3, 0])


def test_validation_alone_gives_what_the_run_gave(tmp_path):
    trained = train_here(tmp_path, eval_iters=2, save=tmp_path / "saved", train_iters=4, eval_at_start=True)
    assert [line["step"] for line in metric_lines(trained) if "validation/lm_loss" in line] == [0, 4]
    alone = train_here(tmp_path, "alone", eval_iters=2, load=tmp_path / "saved", finetune=True, train_iters=0)
    assert series(alone, "validation/lm_loss") == series(trained, "validation/lm_loss")[1:]
    assert series(alone) == []

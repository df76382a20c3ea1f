"""Healthy runs agree in every layout and precision, and each planted fault is traced to its layer."""

import pytest

from tests.verification.running import reports

pytestmark = [pytest.mark.slow, pytest.mark.wide]

BF16 = {"precision": "bfloat16", "force_precision": True}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}, "force_precision": True}
LORA = {"lora": {"rank": 4, "targets": ["query", "projection", "mamba"]}}
DROPOUT = {"hidden_dropout": 0.1, "attention_dropout": 0.1}
TP2 = {"model_parallel_size": 2}


def zero(stage, **options):
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 40, **options}}


def found(report):
    first = report["first_difference"]
    return first and (report["first_layer"], first["check"], first["name"])


def assert_all_agree(results):
    assert {name: found(report) or report["error"] for name, report in results.items() if not report["agrees"]} == {}


def test_healthy_runs_in_one_process_agree(tmp_path):
    lion, sgd = {"type": "lion", "params": {"lr": 1e-3}}, {"type": "sgd", "params": {"lr": 0.1, "momentum": 0.9}}
    results = reports(
        1,
        tmp_path,
        {
            "zero-gradient": BF16 | {"pos_emb": "learned", "qk_norm": "head", "optimizer": lion, "pure_bf16": True},
            "overflows": FP16 | {"optimizer": sgd, "z_loss": 0.01, "document_masking": True, "eod_mask_loss": True},
            "float8": BF16 | {"float8_recipe": "tensorwise", "float8_emulate": True},
            "dropout": DROPOUT | {"lora": LORA["lora"] | {"dropout": 0.1}, "masked_target_ids": [32]},
        },
    )
    assert_all_agree(results)
    assert [each["precision"] for each in results.values()] == ["bfloat16", "fp16", "float8", "fp32"]
    assert 0 < results["overflows"]["grad_norm_difference"] < 5e-3, "skipped steps must not count"
    (key_bias,) = (each for each in results["zero-gradient"]["gradients"] if each["name"].endswith("k.bias"))
    assert key_bias["difference"] > 0.1, "it is all rounding"


def test_healthy_runs_on_two_ranks_agree(tmp_path):
    recomputed = {"checkpoint_activations": True, "checkpoint_selectively": True, "checkpoint_num_layers": 2}
    split = {"train_micro_batch_size_per_gpu": 1}
    cases = {
        "zero-3": BF16 | zero(3) | split | recomputed,
        "offload": FP16 | zero(2, cpu_offload=True) | split,
        "sequence-parallel": BF16 | TP2 | LORA | {"sequence_parallel": True},
    }
    assert_all_agree(reports(2, tmp_path, cases))


def test_faults_in_one_process_are_traced(tmp_path):
    cases = {
        "kernel_gradient_doubled": BF16,
        "kernel_gradient_not_finite": {},
        "kernel_output": {},
        "kernel_input_gradient": {"train_only_embeddings": True},
        "adapter_gradient": LORA,
        "weight_decay_left_out": {"no_weight_decay": ["embedding", "norm", "bias", "state"]},
        "working_weights_stale": BF16,
        "moments_lost_on_resuming": {},
        "dropout_not_repeated": DROPOUT,
    }
    results = reports(1, tmp_path, {name: keys | {"fault": name, "steps": 1} for name, keys in cases.items()})
    assert not any(report["agrees"] for report in results.values())
    assert found(results.pop("weight_decay_left_out"))[:2] == ("blocks.0", "update")
    assert {name: found(report) for name, report in results.items()} == {
        "kernel_gradient_doubled": ("blocks.3", "gradient", "blocks.3.mixer.A_log"),
        "kernel_gradient_not_finite": ("blocks.3", "gradient", "blocks.3.mixer.A_log"),
        "kernel_output": ("blocks.1", "output", "blocks.1"),
        "kernel_input_gradient": ("blocks.1", "input_gradient", "blocks.1"),
        "adapter_gradient": ("blocks.1", "gradient", "blocks.1.attention.out.lora.0.A"),
        "working_weights_stale": ("blocks.1", "copies", "blocks.1.mlp.down.weight"),
        "moments_lost_on_resuming": ("blocks.1", "resumed_state", "blocks.1.mlp.up.weight"),
        "dropout_not_repeated": (None, "resumed_loss", None),
    }
    broken = results["kernel_gradient_not_finite"]
    assert "not finite" in broken["error"]
    assert broken["first_difference"]["difference"] is None


def test_a_copy_that_its_rank_does_not_own_is_checked(tmp_path):
    (report,) = reports(2, tmp_path, {"copy": TP2 | {"fault": "copy_on_another_rank"}}).values()
    assert found(report) == ("blocks.2", "gradient", "blocks.2.norm.weight")
    assert (report["first_difference"]["rank"], report["first_difference"]["step"]) == (1, 1)

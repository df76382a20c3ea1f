"""The layout never changes the result: every layout is held to the run of one process."""

import pytest
import torch
import torch.distributed as dist

from megatron_lite.training.engine.engine import Engine
from tests.ranks import train_each
from tests.support import on_ranks, run_record, series, train_here, train_on_ranks, write_config

pytestmark = pytest.mark.slow

COMMON = {"eval_iters": 1, "eval_interval": 5, "eod_mask_loss": True}  # micro-batches differ in their target counts
MODELS = {
    "mamba": {"attention_config": ["mamba", "mamba"], "norm": "rmsnorm", "pos_emb": "none", "no_weight_tying": True},
    "attention": {"attention_config": ["global", "flash"], "pos_emb": "learned", "gpt_j_residual": True},
    "hybrid": {
        "num_layers": 3,
        "attention_config": ["mamba2", "global", "mamba"],
        "num_attention_heads": 8,
        "num_kv_heads": 4,
        "qk_norm": "full",
        "activation": "swiglu",
        "ffn_hidden_size": 48,
        "mamba_use_bias_in_linears": True,
        "mamba2_head_size": 8,
        "mamba2_state_size": 8,
        "mamba2_groups": 2,
        "mamba2_chunk_size": 8,
        "document_masking": True,
        "z_loss": 1e-2,
    },
}
RARER_MODELS = {
    "latent": {"attention_config": ["mla", "mla"], "q_lora_rank": 12, "kv_lora_rank": 10, "qk_rope_head_size": 4},
    "alibi": {"attention_config": ["global"] * 2, "pos_emb": "alibi", "qk_norm": "head", "norm": "scalenorm"},
    "neox-qk": {"pos_emb": "sinusoidal", "use_qk_layernorm": True, "sliding_window_width": 5},
    "old-rms": {"norm": "rmsnorm", "rms_norm_epsilon": 0.1, "rms_norm_epsilon_placement": "outside", "qk_norm": "full"},
    "one-group": {"attention_config": ["mamba2"] * 2, "mamba2_head_size": 8, "mamba2_state_size": 8},
}

TP4 = {"model_parallel_size": 4, "train_micro_batch_size_per_gpu": 8}
TP2 = {"model_parallel_size": 2, "train_micro_batch_size_per_gpu": 4}
PP2 = {"pipe_parallel_size": 2}
SP = {"sequence_parallel": True}
RECOMPUTE = {"checkpoint_activations": True}
BF16 = {"precision": "bfloat16", "force_precision": True}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8}, "force_precision": True}


def zero(stage, **options):
    # Small parameters would otherwise never be released at stage 3.
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 40, **options}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


def check(folder, ranks, layouts, models=MODELS, tolerance=1e-4):
    runs = {f"{model}-{name}": COMMON | models[model] | keys for name, keys in layouts.items() for model in models}
    for model, keys in models.items():  # first, so that one process compiles the kernels and not every rank
        if not (folder / model).exists():
            train_here(folder, model, **COMMON | keys | {"train_micro_batch_size_per_gpu": 8})
    train_on_ranks(ranks, folder, runs)
    for model in models:
        assert min(series(folder / model, "train/grad_norm")) > 0.25, "clipping must be active"
        for name in layouts:
            assert_same_run(folder / f"{model}-{name}", folder / model, tolerance)


def assert_same_run(actual, expected, tolerance):
    for metric in ("train/lm_loss", "train/grad_norm", "validation/lm_loss", "test/lm_loss"):
        assert series(actual, metric) == pytest.approx(series(expected, metric), rel=tolerance), (actual.name, metric)


def only(model):
    return {model: MODELS[model]}


def test_data_parallel_at_each_zero_stage(folder):
    check(folder, 2, {f"zero{stage}": zero(stage) for stage in range(4)})


@pytest.mark.wide
def test_offload_and_recomputation_with_zero(folder):
    layouts = {
        "offload1": zero(1, cpu_offload=True),
        "offload2": zero(2, offload_optimizer={"device": "cpu"}),
        "offload3": zero(3, offload_optimizer={"device": "cpu"}),
        "weights3": zero(3, offload_param={"device": "cpu"}),
        "both3": zero(3, offload_param={"device": "cpu"}, offload_optimizer={"device": "cpu"}) | RECOMPUTE,
        "recompute3": zero(3) | RECOMPUTE,
        "selective": zero(2) | RECOMPUTE | {"checkpoint_selectively": True, "checkpoint_num_layers": 2},
    }
    check(folder, 2, layouts, only("hybrid"))


def test_tensor_parallel(folder):
    layouts = {"tp2": TP2, "tp2-sp": TP2 | SP, "tp2-divided": TP2 | RECOMPUTE | {"partition_activations": True}}
    check(folder, 2, layouts, MODELS | RARER_MODELS)


def test_pipeline_tied_and_untied(folder):
    models = MODELS | {"mamba-tied": MODELS["mamba"] | {"no_weight_tying": False}}
    models["attention-untied"] = MODELS["attention"] | {"no_weight_tying": True}
    check(folder, 2, {"pp2": PP2}, models)


@pytest.mark.wide
def test_four_ranks(folder):
    check(folder, 4, {"tp4": TP4})
    layouts = {"tp4-sp": TP4 | SP, "tp2-zero2": TP2 | zero(2), "tp2-zero3": TP2 | SP | zero(3)}
    check(
        folder,
        4,
        layouts | {"pp2-dp2": PP2 | RECOMPUTE, "pp2-offload": PP2 | zero(1, cpu_offload=True)},
        only("hybrid"),
    )


@pytest.mark.wide
def test_all_three_at_once(folder):
    check(folder, 8, {"3d": TP2 | PP2 | SP | zero(1)})


@pytest.mark.wide
def test_sixteen_bits_follow_fp32(folder):
    layouts = {"tp2": TP2 | SP, "pp2": PP2, "zero0": zero(0), "zero2": zero(2), "zero3": zero(3)}
    runs = {
        f"{name}-{bits}": keys | each for name, keys in layouts.items() for bits, each in [("bf", BF16), ("fp", FP16)]
    }
    accumulated = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}, "fp32_allreduce": True}
    runs |= {
        "wide-dp": accumulated | zero(1),
        "wide-pp": accumulated | PP2,
        "offload-fp": FP16 | zero(1, cpu_offload=True),
    }
    check(folder, 2, runs, only("hybrid"), tolerance=0.03)


def overflow_on_the_last_rank(configs):
    measure = Engine.squared_gradient_norms

    def spoil_third_step(engine):
        engine.steps = getattr(engine, "steps", 0) + 1
        if engine.steps == 3 and dist.get_rank() == dist.get_world_size() - 1:
            engine.zero_shards["head.norm.bias"].gradient()[-1] = torch.inf
        return measure(engine)

    Engine.squared_gradient_norms = spoil_third_step
    train_each(configs)


def test_an_overflow_on_one_rank_skips_the_step_on_all(tmp_path):
    keys = FP16 | {"fp16": FP16["fp16"] | {"hysteresis": 1}, "train_iters": 6}
    layouts = {"tp": TP2, "pp": PP2, "dp": zero(2)}
    configs = [write_config(tmp_path, name, **keys | layout) for name, layout in layouts.items()]
    on_ranks(2, f"{__name__}:overflow_on_the_last_rank", configs)
    for name in layouts:
        assert series(tmp_path / name, "train/loss_scale") == [256, 256, 128, 128, 128, 128]
        rates = series(tmp_path / name, "train/learning_rate")
        assert rates[1] == rates[2] != rates[3]
        assert [event["step"] for event in run_record(tmp_path / name)["events"] if "grad_norm" in event] == [3]
        assert series(tmp_path / name) == pytest.approx(series(tmp_path / "dp"), rel=2e-3)


def test_a_run_moves_from_layout_to_layout(folder, tmp_path):
    keys = COMMON | MODELS["hybrid"]
    unbroken = train_here(tmp_path, "unbroken", **keys)
    keys |= {"save": tmp_path / "saved", "load": tmp_path / "saved", "log_dir": tmp_path / "moving", "exit_interval": 2}
    train_here(tmp_path, "alone", **keys)
    legs = {"tp": TP2, "pp": PP2 | {"train_micro_batch_size_per_gpu": 1}, "zero3": zero(3), "zero1": zero(1)}
    train_on_ranks(2, tmp_path, {name: keys | layout for name, layout in legs.items()})
    assert run_record(tmp_path / "moving")["resume_count"] == 4
    assert_same_run(tmp_path / "moving", unbroken, 1e-4)

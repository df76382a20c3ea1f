"""A key that is set to no effect is named, in one notice."""

import pytest
from torch import nn

from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.config.finding import shipped_configs
from megatron_lite.model.registry import register_block_type, register_mixer
from megatron_lite.model.sublayer import Sublayer
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.support import TINY, series, train_here, write_config, write_corpus

BASE = {key: value for key, value in TINY.items() if key != "split"}
TWO_SETS = {"train_data_paths": ["a", "b"]}
MAMBA2 = {"attention_config": "mamba2", "mamba2_head_size": 8}
CHECKPOINTED = {"checkpoint_activations": True}
FP16 = {"precision": "fp16"}

# A key and its value; keys beside which it has no effect; keys beside which it has one, if there are any.
CASES = [
    ("split", "969,30,1", TWO_SETS, {"data_path": "a"}),
    ("train_data_weights", [1, 2], TWO_SETS | {"weight_by_num_documents": True}, TWO_SETS),
    ("weighted_sampler_alpha", 0.3, TWO_SETS, TWO_SETS | {"weight_by_num_documents": True}),
    ("weight_by_num_documents", True, {"data_path": "a"}, TWO_SETS),
    ("valid_data_paths", ["v"], TWO_SETS, TWO_SETS | {"eval_iters": 1}),
    ("vocab_file", "missing.json", {}, {"tokenizer_type": "HFTokenizer"}),
    ("eval_at_start", True, {}, {"eval_iters": 1}),
    ("eval_interval", 5, {}, {"eval_tasks": "piqa"}),
    ("eval_micro_batch_size", 1, {}, {"eval_iters": 1}),
    ("char_level_ppl", True, {}, {"eval_iters": 1}),
    ("eval_limit", 3, {}, {"eval_tasks": "piqa"}),
    ("no_weight_decay", [], {"weight_decay": 0}, {}),
    ("max_rollbacks", 1, {"skip_spikes": True}, {"rollback_after_spikes": 2}),
    ("fp16.hysteresis", 3, {"precision": "bfloat16"}, FP16),
    ("fp16.loss_scale_window", 3, FP16 | {"fp16.loss_scale": 4}, FP16),
    ("force_precision", True, {}, FP16),
    ("sequence_parallel", True, {}, {"model_parallel_size": 2}),
    ("partition_activations", True, CHECKPOINTED, CHECKPOINTED | {"model_parallel_size": 2}),
    ("checkpoint_num_layers", 2, {}, CHECKPOINTED),
    ("checkpoint_num_layers", 2, CHECKPOINTED | {"compile": True, "checkpoint_selectively": True}, CHECKPOINTED),
    ("zero_optimization.stage3_max_live_parameters", 9, {}, {"zero_optimization.stage": 3}),
    ("zero_optimization.offload_param", {"device": "cpu"}, {}, {"zero_optimization.stage": 3}),
    ("zero_optimization.reduce_bucket_size", 9, {}, {"zero_optimization.stage": 1}),
    ("keep_last_n_checkpoints", 2, {}, {"save": "s"}),
    ("checkpoint_scale", "log", {"save": "s"}, {"save": "s", "checkpoint_factor": 2}),
    ("no_load_optim", True, {"load": "s", "finetune": True}, {"load": "s"}),
    ("s3_exit_timeout", 1, {"save": "s"}, {"save": "s", "s3_path": "s3://b"}),
    ("wandb_group", "g", {}, {"use_wandb": True}),
    ("profile_step_start", 2, {}, {"profile": True}),
    ("memory_profiling_path", "p", {"profile": True}, {"memory_profiling": True}),
    ("mamba_state_size", 8, MAMBA2, {}),
    ("mamba2_groups", 2, {}, MAMBA2),
    ("kv_lora_rank", 8, {}, {"attention_config": "mla"}),
    ("rotary_pct", 0.5, {"pos_emb": "alibi"}, {}),
    ("pos_emb", "rotary", {"attention_config": "mamba"}, {}),
    ("sliding_window_width", 4, {"attention_config": "mamba"}, {}),
    ("sliding_window_width", 4, {"attention_config": {"type": "flash", "sliding_window_width": 2}}, {}),
    ("activation", "relu", {"attention_config": "mamba"}, {"attention_config": "mamba", "ffn_config": "mlp"}),
    ("gpt_j_residual", True, {"ffn_config": "none"}, {}),
    ("bias_gelu_fusion", True, {"activation": "relu"}, {}),
    ("rms_norm_epsilon", 1e-6, {}, MAMBA2),
    ("use_bias_in_norms", False, {"norm": "rmsnorm"}, {}),
    ("init_method_std", 0.1, {"init_method": "small_init", "output_layer_init_method": "wang_init"}, {}),
    ("min_lr", 1e-4, {"lr_decay_style": "constant"}, {}),
    ("lr_decay_iters", 5, {"lr_decay_style": "inverse_sqrt", "warmup_iters": 2}, {"lr_decay_style": "constant"}),
    ("warmup", 0.01, {"warmup_iters": 2}, {}),
    ("eval_iters", 1, TWO_SETS, TWO_SETS | {"test_data_paths": "t"}),
    ("eval_at_start", True, {"eval_iters": 1, "split": "9,0,1"}, {"eval_iters": 1}),
    (
        "train_data_weights",
        [2],
        {"train_data_paths": "a"},
        {"train_data_paths": ["a", "b"], "train_data_weights": [1, 2]},
    ),
    (
        "merge_file",
        "m",
        {"tokenizer_type": "HFTokenizer", "vocab_file": "v"},
        {"tokenizer_type": None, "vocab_file": "v"},
    ),
    ("bf16.hysteresis", 3, FP16, None),
    ("fp32_allreduce", True, {}, FP16),
    ("gpt_j_tied", True, {}, {"gpt_j_residual": True}),
    ("override_lr_scheduler", True, {}, {"load": "s"}),
    (
        "zero_optimization.offload_optimizer.pin_memory",
        True,
        {},
        {"zero_optimization": {"stage": 1, "cpu_offload": True}},
    ),
    ("zero_optimization.allgather_bucket_size", 8, {"zero_optimization.stage": 1}, None),
    ("temperature", 0.5, {}, None),
    ("make_vocab_size_divisible_by", 8, {}, {"padded_vocab_size": None}),
]


def inert(**keys):
    return load_config([], BASE | keys).inert_keys()


@pytest.mark.parametrize(("key", "value", "without_effect", "with_effect"), CASES, ids=[case[0] for case in CASES])
def test_a_key_is_named_exactly_where_it_has_no_effect(key, value, without_effect, with_effect):
    assert key in inert(**without_effect | {key: value})
    assert with_effect is None or key not in inert(**{key: value} | with_effect)


def test_a_key_that_leaves_its_feature_off_is_not_named():
    assert inert(sequence_parallel=False, wandb_team=None, gpt_j_tied=False, fp16={"enabled": False}) == {}


def test_a_key_in_one_layers_entry_is_named_too():
    entry = {"type": "flash", "pos_emb": "none", "rotary_pct": 0.5}
    assert inert(attention_config=["mamba", entry])["rotary_pct in attention_config"] == "pos_emb is not rotary"


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_models_set_no_key_in_vain(name):
    if (args := load_config(name, {"load": "s", "save": "s"})).has_model:
        assert args.inert_keys() == {}


def test_one_notice_names_them_all_and_they_change_neither_a_run_nor_its_resume(tmp_path):
    common = {"data_path": None, "train_data_paths": [write_corpus(tmp_path)], "split": None, "train_iters": 4}
    common["lr_decay_style"] = "constant"
    plain = series(train_here(tmp_path, "plain", **common))
    assert not [each for each in notices_so_far() if "no effect" in each]

    saving = common | {"save": tmp_path / "saved", "load": tmp_path / "saved"}
    in_vain = {"split": "1,1,1", "kv_lora_rank": 8, "rms_norm_epsilon": 0.5, "num_workers": 2, "temperature": 0.5}
    in_vain |= {"allow_tf32": True, "deepspeed_extra_args": {"no_such_thing": 1}, "token_dtype": "uint16"}
    in_vain |= {"allow_chopped": False, "min_lr": 1e-3, "gpt_j_tied": True, "train_data_weights": [3]}
    in_vain |= {"zero_optimization": {"stage": 1}, "fp32_allreduce": True}
    train_here(tmp_path, **saving | in_vain, exit_interval=2)
    (said,) = [each for each in notices_so_far() if "no effect" in each]
    assert [key for key in in_vain if key not in said] == []
    assert series(train_here(tmp_path, **saving, mamba2_groups=2)) == plain


def test_plan_names_those_that_the_config_decides(tmp_path, capsys):
    assert main(["plan", str(write_config(tmp_path, sequence_parallel=True)), "--json"]) == 0
    assert "sequence_parallel: there is no tensor parallelism" in capsys.readouterr().err


def test_document_masking_needs_a_mixer_that_says_that_it_masks(tmp_path):
    class Blind(Sublayer):
        pass

    register_mixer("blind", Blind)
    args = load_config(write_config(tmp_path, attention_config="blind", document_masking=True))
    with pytest.raises(ConfigError, match=r"document_masking.*'blind' would read across documents"):
        args.check_trainable(1)


def test_document_masking_with_a_block_type_gets_a_notice(tmp_path):
    class Unchanged(nn.Module):
        def __init__(self, build):
            super().__init__()

        def forward(self, x, context):
            return x

    register_block_type("unchanged", Unchanged)
    train_here(tmp_path, attention_config=["unchanged", "global"], document_masking=True, train_iters=1)
    assert [each for each in notices_so_far() if "document_masking works in 'unchanged' layers only" in each]

"""GPT-NeoX's configs as people have them: whole dumps, older keys, and keys of features that are not here.

`neox_keys.json` has its keys of May 2026 with their defaults.
"""

import json
import re
from pathlib import Path

import pytest
import yaml

from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.config.neox_keys import UNSUPPORTED
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.support import TINY

DEFAULTS = json.loads((Path(__file__).parent / "neox_keys.json").read_text())
LLAMA = {"attention_config": None, "mlp_type": "llama", "activation": "silu"}


def config(**keys):
    return load_config([], TINY | keys)


def complaint(**keys):
    with pytest.raises(ConfigError) as caught:
        config(**keys)
    return str(caught.value)


def test_a_dump_of_the_defaults_changes_nothing():
    keys = TINY | {"fp16": {"enabled": True, "hysteresis": 1}, "optimizer": {"type": "Lion"}, "train_batch_size": 2}
    plain, dumped = load_config([], keys), load_config([], DEFAULTS | keys)
    dumped.check_trainable(1)
    changed = {key for key, value in dumped.resolved().items() if value != plain.resolved()[key]}
    # Here these are not set by default, and then come to the same values.
    assert changed <= {"distributed_backend", "gradient_accumulation_steps", "launcher", "master_port", "wandb_host"}


def test_a_dump_with_the_values_that_gpt_neox_derives(tmp_path):
    derived = yaml.safe_load("""{
        batch_size: 2, gas: 2, gradient_accumulation_steps: 2, clip_grad: 0.25, global_num_gpus: 2,
        optimizer_type: Adam, lr: 0.01, dynamic_loss_scale: true, is_pipe_parallel: true, sparsity_config: {},
        precision: bfloat16, deepspeed_extra_args: {bf16: {enabled: true}}, text_gen_type: unconditional,
        zero_optimization: {stage: 1}, zero_stage: 1, zero_reduce_scatter: true, zero_contiguous_gradients: false,
        zero_reduce_bucket_size: 500000000, rank: 0, local_rank: 0, world_size: 2, do_train: 1, user_script: train.py,
        git_hash: ea7aefd, config_files: {a.yml: "{}"}, save_iters: [5, 10], mlp_type: regular,
        num_experts: 1, expert_interval: 2, moe_loss_coeff: 0.1, moe_type: megablocks, use_tutel: false,
    }""")
    (tmp_path / "dump.json").write_text(json.dumps(DEFAULTS | TINY | derived))
    args = load_config(tmp_path / "dump.json")
    args.check_trainable(2)
    assert (args.precision.format, args.batch_sizes(2)[:3], args.model.function()["ffn_hidden_size"]) == (
        "bfloat16",
        (2, 2, 2),
        128,
    )
    assert NeoXArgs.from_json(args.to_json()).resolved() == args.resolved()


def test_no_key_of_gpt_neox_is_unknown_at_any_value():
    for key in DEFAULTS:
        try:
            config(**{key: 3})
        except ConfigError as error:
            assert "unknown" not in str(error), key


def test_an_option_is_a_hint_while_its_feature_is_off():
    keys = {"moe_loss_coeff": 2, "te_fp8_wgrad": False, "mup_width_scale": 4, "use_flashattn_swiglu": True}
    zero = {"stage": 1, "load_from_fp32_weights": False, "offload_optimizer": {"buffer_count": 4, "ratio": 1.0}}
    nested = ["zero_optimization.load_from_fp32_weights", "zero_optimization.offload_optimizer.buffer_count"]
    assert config(**keys, zero_optimization=zero).hints == [*keys, *nested]
    assert re.fullmatch(r"te_mha .*Transformer Engine.*", complaint(**keys, te_mha=True))
    assert "moe_aux_loss_weight" in complaint(**keys, moe_num_experts=8)
    assert "Did you mean 'moe_num_experts'" in complaint(moe_num_expert=8)
    assert "ZeRO++" in complaint(zero_optimization={"stage": 3, "zero_quantized_weights": True})
    assert "NVMe" in complaint(zero_optimization={"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/a"}})


@pytest.mark.parametrize("key", [key for key in UNSUPPORTED if "." not in key])
def test_an_unsupported_feature_is_refused_only_when_it_is_on(key):
    config(**{key: DEFAULTS.get(key, UNSUPPORTED[key].off)})
    assert re.match(rf"{key} .*does not support", complaint(**{key: {"enabled": True}}))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"save-interval": 1000}, {"checkpoint_factor": 1000}),
        ({"save_interval": 7, "checkpoint_factor": 7}, {"checkpoint_factor": 7}),
        (
            {"train_data_paths": ["a"], "label_data_paths": ["b"]},
            {"train_data_paths": ["a"], "train_label_data_paths": ["b"]},
        ),
        ({"decay_lr_to": 0.033}, {"min_lr": 0.00033}),
        ({"attention_type": "multiquery"}, {"num_kv_heads": 1}),
        ({"attention_type": "groupedquery", "num_kv_heads": 2}, {"num_kv_heads": 2}),
        (
            {"zero_optimization": {"stage": 3, "cpu_offload_params": True}},
            {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}},
        ),
        (
            LLAMA | {"activation": "gelu", "intermediate_size": 48},
            {"attention_config": None, "activation": "geglu", "ffn_hidden_size": 48, "use_bias_in_mlp": False},
        ),
    ],
    ids=lambda keys: " ".join(keys),
)
def test_an_older_key_is_read_as_what_it_became(old, new):
    assert config(**old).resolved() == config(**new).resolved()
    assert len(notices_so_far()) == 1


@pytest.mark.parametrize(
    ("keys", "width"),
    [
        ({"hidden_size": 4096}, 11008),  # LLaMA 7B
        ({"hidden_size": 5120}, 13824),  # LLaMA 13B
        ({"hidden_size": "8192"}, 22016),  # LLaMA 65B
        ({"hidden_size": 4096, "intermediate_size": 14336}, 14336),  # Mistral 7B
    ],
)
def test_mlp_type_llama_gives_the_published_widths(keys, width):
    model = config(**LLAMA | keys).model
    assert (model.activation, model.function()["ffn_hidden_size"], model.use_bias_in_mlp) == ("swiglu", width, False)
    assert f"ffn_hidden_size: {width}" in notices_so_far()[0]


def test_an_older_key_yields_to_an_override_and_not_to_a_file(tmp_path):
    (tmp_path / "old.yml").write_text(yaml.safe_dump(TINY | {"save-interval": 1000}))
    (tmp_path / "new.yml").write_text("checkpoint_factor: 5")
    assert load_config(tmp_path / "old.yml", {"checkpoint_factor": 5}).checkpoint.checkpoint_factor == 5
    with pytest.raises(ConfigError, match=r"save_interval \(.*old.yml, line \d+\) and checkpoint_factor \(.*new.yml"):
        load_config([tmp_path / "old.yml", tmp_path / "new.yml"])


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("hidden_szie", "hidden_size"),
        ("num_layer", "num_layers"),
        ("seqlength", "seq_length"),
        ("save_intervall", "save_interval"),
        ("mamba_inner_fusion", "mamba_inner_func_fusion"),
        ("num_heads", "num_attention_heads"),
        ("vocab_size", "padded_vocab_size"),
        ("max_lr", "optimizer.params.lr"),
        *((key, None) for key in ("print_interval", "weight_tying", "mamba4_state_size", "ffn_dim_multiplier")),
    ],
)
def test_spelling_advice_keeps_the_meaning(key, meant):
    assert (f"Did you mean '{meant}'?" if meant else "removing it may change the model") in complaint(**{key: 1})


@pytest.mark.parametrize(
    "keys",
    [
        {"opt_pos_emb_offset": 2},
        {"pos_emb": "rpe"},
        {"attention_config": ["local", "global"]},
        {"pos_emb": "alibi", "apply_query_key_layer_scaling": True},
        {"use_qk_layernorm": True, "num_kv_heads": 2},
        LLAMA | {"activation": "mish"},
    ],
    ids=str,
)
def test_advice_that_alters_the_model_says_so(keys):
    assert "another model" in complaint(**keys)

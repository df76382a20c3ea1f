"""How `b3719cf/` was written. It runs on that release's code, and its output is never regenerated with a later one:

git worktree add ../release b3719cf && cp -r tests/released ../release/tests/
cd ../release && python -m tests.released.record
"""

import json
import re
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import megatron_lite as ml
from megatron_lite.cli import VERBS
from megatron_lite.config.args import SECTIONS
from megatron_lite.config.neox_keys import HINTS, MIRRORS, UNSUPPORTED
from megatron_lite.config.reference import _choices, all_fields
from tests.released import probes
from tests.released.probes import RELEASE, SAVED_STEP
from tests.support import ROOT, write_corpus

# fmt: off
# Clipping is active and eps is large, since Adam would otherwise hide a wrongly scaled gradient.
BASE = {
    "num_layers": 2, "hidden_size": 4, "num_attention_heads": 2, "head_size": 4, "seq_length": 8,
    "init_method_std": 0.3, "tokenizer_type": "CharLevelTokenizer", "data_path": "corpus.jsonl", "split": "8,1,1",
    "optimizer": {"type": "Adam", "params": {"lr": 0.05, "betas": [0.9, 0.95], "eps": 1e-3}},
    "gradient_clipping": 0.25, "lr_decay_style": "cosine", "train_iters": 5, "eval_iters": 0,
    "train_batch_size": 4, "train_micro_batch_size_per_gpu": 2,
}
MAMBA = {"mamba_state_size": 4, "mamba_inner_func_fusion": True}
MAMBA2 = {"mamba2_state_size": 4, "mamba2_head_size": 2, "mamba2_groups": 2, "mamba2_chunk_size": 4}
MLA = {"kv_lora_rank": 4, "qk_rope_head_size": 2}
HYBRID = {
    "num_layers": 4, "attention_config": ["mamba", "mla", "mamba2", "flash"], "pos_emb": "rotary",
    "norm": "rmsnorm", "activation": "geglu", "ffn_hidden_size": 6, "q_lora_rank": 4, "no_weight_tying": True,
    **MAMBA | MAMBA2 | MLA,
}
RUNS = {
    "gpt2": {"pos_emb": "learned", "hidden_dropout": 0.1, "attention_dropout": 0.2, "use_qk_layernorm": True},
    "pythia": {
        "pos_emb": "rotary", "rotary_pct": 0.5, "gpt_j_residual": True, "hidden_dropout": 0.1,
        "init_method": "small_init", "output_layer_init_method": "wang_init", "qk_norm": "full",
    },
    "gpt_j": {
        "pos_emb": "rotary", "gpt_j_residual": True, "gpt_j_tied": True, "attention_config": ["global", "mla"],
        **{"hidden_dropout": 0.1, "optimizer": {"type": "sgd", "params": {"lr": 0.5, "momentum": 0.9}}} | MLA,
    },
    "llama": {
        "pos_emb": "rotary", "norm": "rmsnorm", "activation": "swiglu", "intermediate_size": 18, "qk_norm": "head",
        "num_kv_heads": 1, "sliding_window_width": 3, "use_bias_in_attn_linear": False, "use_bias_in_mlp": False,
        "document_masking": True, "z_loss": 1e-2,
    },
    "mamba": {
        "attention_config": ["mamba", "mamba2"], "pos_emb": "none", "mamba_use_bias_in_linears": True,
        **{"output_layer_init_method": "single_residual_scaled_normal", "hidden_dropout": 0.1} | MAMBA | MAMBA2,
    },
    "hybrid": HYBRID,
    "lora": {
        **HYBRID | {"load": "hybrid", "finetune": True},
        "lora": {
            "rank": 2, "alpha": 4, "dropout": 0.1,
            "targets": ["query", "key", "value", "projection", "mlp", "head", "mamba"],
        },
    },
    "registered": {"num_layers": 3, "attention_config": ["gated_shift", "global", "squared_relu"], "pos_emb": "alibi"},
}
EVERY_METRIC = {
    "train_iters": 2, "eval_iters": 1, "eval_interval": 1, "z_loss": 1e-4, "peak_theoretical_tflops": 1,
    "fp16": {"enabled": True, "initial_scale_power": 4}, "force_precision": True, "wall_clock_breakdown": True,
    **dict.fromkeys(["log_logit_mean", "log_param_norm", "log_grad_norm", "log_grad_pct_zeros"], True),
    "log_optimizer_states": True,
}
# fmt: on

# Each key is tried with these values, first alone and then beside each of the companions.
VALUES = [True, False, 2, 4, 8, 16, 0.5, 0.001, 1 << 24, 0, 1, "name", ["name"], [2], [0.5, 0.5]]
OWN_VALUES = {
    "attention_config": [[["mamba", "flash"], "all"]],
    "split": "90,5,5",
    "optimizer": {"type": "lion"},
    "rope_scaling": {"type": "llama3", "factor": 2},
    "lora": {"rank": 2, "targets": ["query"]},
    "lora.targets": ["mlp"],
    "kernel_backends": {"selective_scan": "reference"},
    "eval_task_options": {"piqa": {"num_fewshot": 1, "limit": 2, "generation_kwargs": {"max_gen_toks": 4}}},
    "s3_options": {"endpoint_url": "http://localhost:9000"},
    "env": {"NCCL_DEBUG": "INFO"},
    "deepspeed_extra_args": {"steps_per_print": 10},
}
BLENDS = {"data_path": None, "split": None} | {f"{part}_data_paths": ["a"] for part in ("train", "valid", "test")}
COMPANIONS = [
    {},
    {"pos_emb": "rotary", "rope_scaling": OWN_VALUES["rope_scaling"], "gpt_j_residual": True, "track_energy": True},
    {"lora": OWN_VALUES["lora"], "attention_config": ["mamba", "global"], "no_weight_tying": True},
    BLENDS,
    {"train_iters": None},
    {"tokenizer_type": None, "vocab_file": "vocab.json", "merge_file": "merges.txt"},
    {"optimizer": {"type": "sgd"}},
    {"lr_decay_style": "infinite", "lr_plateau": 0.01, "lr_anneal_iters": 1, "lr_cooldown_iters": 1, "min_lr": 0.001},
    {"lr_decay_style": "wsd", "lr_anneal_iters": 1},
    {"precision": "bfloat16", "pure_bf16": True},
    {"fp16": {"enabled": True}},
    {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}},
    {"float8_recipe": "tensorwise", "precision": "bfloat16"},
    {"finetune": True, "checkpoint_activations": True, "checkpoint_factor": 2, "eval_tasks": ["piqa"]},
]


def write(name, entries):
    """JSON with a line for each entry."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (RELEASE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_run(name, own_keys):
    keys = (
        BASE | {"save": name, "load": name, "log_dir": f"logs/{name}", "extra_save_iters": [0, SAVED_STEP]} | own_keys
    )
    results = {"keys": keys, "curve": probes.curve(probes.train(keys))}
    saved = f"global_step{SAVED_STEP}"
    results |= {
        "initial": probes.stored_weights(f"{name}/global_step0"),
        "saved": probes.stored_weights(f"{name}/{saved}"),
    }
    for folder in Path(name).glob("global_step*"):
        if folder.name != saved:
            shutil.rmtree(folder)
    Path(name, "latest").write_text(saved)
    shutil.copytree(name, RELEASE / "checkpoints" / name, ignore=shutil.ignore_patterns(".*"))
    write(f"{name}.json", results | {"loaded": probes.loaded_model(name)})


def accepted(base, key, values, also=None):
    """The overrides with the first of `values` that the release takes for `key`, and `also` for that key."""
    for companions in COMPANIONS:
        for value in values:
            overrides = {name: each for name, each in companions.items() if name != key} | {
                also or key: value,
                key: value,
            }
            with suppress(ml.UserError):
                ml.load_config([], base | overrides)
                return overrides
    return None


def record_keys():
    base, rows = BASE | {"save": "new", "load": "old"}, {}
    for key, field in (pair for section in SECTIONS.values() for pair in all_fields(section)):
        # The first are set through their block, and the release refused every value of the second.
        if key.startswith("eval_task_options.") or key == "zero_optimization.load_from_fp32_weights":
            continue
        for choice in _choices(field.annotation):
            rows[f"{key}={choice}"] = accepted(base, key, [choice])
        if not _choices(field.annotation):
            others = [OWN_VALUES[key]] if key in OWN_VALUES else [each for each in VALUES if each != field.default]
            rows[key] = accepted(base, key, others) or accepted(base, key, [{}, field.default])
    rows |= {key: accepted(base, key, [False]) for key in HINTS}
    rows |= {key: accepted(base, key, [off]) for key, (_, off) in UNSUPPORTED.items()}
    for key, real in MIRRORS.items():
        rows[key] = next(filter(None, (accepted(base, key, [value], also=real) for value in [*VALUES, "adam"])))
    assert all(rows.values()), [name for name, row in rows.items() if not row]
    write("keys.json", {"base": base} | rows)
    write("defaults.json", ml.load_config([], base).resolved())


def main():
    for page in ("python-api.md", "architecture.md"):
        blocks = re.findall(r"```python\n.*?```\n", (ROOT / "docs" / page).read_text(), re.DOTALL)
        (RELEASE / page).write_text("\n".join([f"The code of docs/{page} in release b3719cf.\n", *blocks]))
    write("flags.json", {program: probes.flags_of(program) for program in (*VERBS, "deepy.py")})
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        record_keys()
        shutil.copy(write_corpus(".", documents=30), RELEASE)
        probes.register_example_blocks()
        for name, keys in RUNS.items():
            record_run(name, keys)
        keys = BASE | EVERY_METRIC
        write("metrics.json", {"keys": keys, "names": probes.metric_names(probes.train(keys))})


if __name__ == "__main__":
    main()

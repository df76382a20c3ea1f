"""The table of what combines, in docs/parallelism.md, is what the checks before a launch accept and refuse."""

import json
import re
from itertools import combinations

import pytest

from megatron_lite.config import load_config
from megatron_lite.launch.rules import check_job
from megatron_lite.utils.errors import ConfigError
from tests.support import ROOT, TINY

BASE = TINY | {"moe_num_experts": 4, "split": None, "train_data_paths": ["data.jsonl"]}
PURE_BF16 = {"pure_bf16": True, "precision": "bfloat16"}
LENGTHS = {"difficulty": [8, 16], "max_step": [2]}
CURRICULUM = {"min_difficulty": 8, "max_difficulty": 16, "schedule_type": "fixed_discrete", "schedule_config": LENGTHS}
FEATURES = {
    "Tensor parallelism": {"model_parallel_size": 2},
    "Sequence parallelism": {"sequence_parallel": True, "model_parallel_size": 2},
    "Pipeline parallelism": {"pipe_parallel_size": 2},
    "Context parallelism": {"context_parallel_size": 2},
    "Expert parallelism": {"expert_parallel_size": 2},
    **{f"ZeRO-{stage}": {"zero_optimization.stage": stage} for stage in (1, 2, 3)},
    "Optimizer offload": {"zero_optimization.cpu_offload": True},
    "Activation checkpointing": {"checkpoint_activations": True},
    "compile": {"compile": True},
    "Compiled selective checkpointing": {
        "checkpoint_selectively": True,
        "checkpoint_activations": True,
        "compile": True,
    },
    "fp16": {"precision": "fp16"},
    "bf16": {"precision": "bfloat16"},
    "pure_bf16": PURE_BF16,
    "kahan_summation": {"kahan_summation": True} | PURE_BF16,
    "document_masking": {"document_masking": True},
    "LoRA": {"lora": {"rank": 2, "targets": "mamba"}},
    "Muon": {"optimizer": {"type": "Muon", "params": {"lr": 0.01}}},
    "A running average": {"ema_decay": 0.9},
    "muP": {"use_mup": True, "mup_base_hidden_size": 16},
    "batch_size_schedule": {"batch_size_schedule": [[5, 16]]},
    "curriculum_learning": {"curriculum_learning": CURRICULUM},
    "Multi-token prediction": {"mtp_heads": 1},
    "Conversations": {"chat_template": "plain"},
    "DPO": {"train_impl": "dpo"},
    "KTO": {"train_impl": "kto"},
    "A reward model": {"train_impl": "rm"},
}


def refused_in_the_table():
    section = (ROOT / "docs/parallelism.md").read_text().split("## What combines")[1].split("\n## ")[0]
    plain = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", section).replace("`", "")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in plain.splitlines() if line.startswith("|")]
    return {name: set(filter(None, others.split("; "))) for name, _, others in rows[2:]}


def check(folder, keys, ranks=4):
    (path := folder / "run.json").write_text(json.dumps(BASE | {"zero_optimization": {"stage": 1}}))
    check_job(load_config(path, keys), ranks, is_cluster_job=False)


def test_each_pair_is_accepted_or_refused_as_the_table_says(tmp_path):
    table, refused = refused_in_the_table(), {name: set() for name in FEATURES}
    for (first, keys), (second, others) in combinations(FEATURES.items(), 2):
        if any(keys[key] != others[key] for key in keys.keys() & others.keys()):
            continue  # two values of one key
        try:
            check(tmp_path, keys | others)
        except ConfigError as error:
            refused[first].add(second)
            refused[second].add(first)
            for each in (keys, others):
                assert any(key.partition(".")[0] in str(error) for key in each), (first, second, error)
    assert refused == table


@pytest.mark.parametrize(
    ("keys", "ranks", "message"),
    [
        ({}, 3, "takes 1 x 1 x 2 ranks.*--nproc 2"),
        ({"seq_length": 15}, 2, "2 ranks cannot share a sequence of 15 tokens"),
        ({"model_parallel_size": 4}, 8, "num_attention_heads is 4, which 4 x 2 ranks(?s:.*)context_parallel_size: 2"),
        ({"attention_config": "mamba2"}, 2, "Mamba-2's head count is 1, which 2 ranks"),
        ({"attention_config": "gated_deltanet"}, 2, "deltanet_value_heads is 1"),
    ],
)
def test_context_parallelism_names_what_it_cannot_divide(tmp_path, keys, ranks, message):
    with pytest.raises(ConfigError, match=f"context_parallel_size.*{message}"):
        check(tmp_path, {"context_parallel_size": 2} | keys, ranks)

"""Most of GPT-NeoX's checkpoints are written here from transformers' models, which then say what the logits must be.

Those in `neox_samples` were trained and saved by GPT-NeoX of 2024 itself, and `expected.json` has its logits.
"""

import argparse
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from megatron_lite import load_config, load_model
from megatron_lite.checkpoint import Checkpoint
from tests.interop.models import LLAMA3, assert_same_logits, random_model, run
from tests.support import train_here

SAMPLES = Path(__file__).parent / "neox_samples"

COMMON = {
    "num-layers": 2,
    "hidden-size": 32,
    "num-attention-heads": 4,
    "max-position-embeddings": 96,
    "pos-emb": "rotary",
    "no-weight-tying": True,
    "tokenizer-type": "CharLevelTokenizer",
    "use_bias_in_norms": False,  # which GPT-NeoX does not read
    "optimizer": {"type": "OneBitAdam"},
    "use_comet": True,
}
KEYS = {
    "neox": {
        "gpt_j_residual": True,
        "intermediate_size": 48,
        "layernorm_epsilon": 0.1,
        "rotary_pct": 0.5,
        "rotary_emb_base": 300,
        "rope_scaling": {"type": "linear", "factor": 2},
    },
    "neox-serial": {
        "no-weight-tying": False,
        "intermediate_size": 48,
        "rotary_pct": 0.25,
        "bias_gelu_fusion": True,
        "use_bias_in_attn_linear": False,
    },
    "llama": {
        "norm": "rmsnorm",
        "rms_norm_epsilon": 0.1,
        "num_kv_heads": 2,
        "activation": "swiglu",
        "intermediate_size": 144,
        "use_bias_in_attn_linear": False,
        "use_bias_in_mlp": False,
        "rotary_emb_base": 500,
        "rope_scaling": {"type": "llama3"} | {key: value for key, value in LLAMA3.items() if "rope" not in key},
    },
    "mamba": {"attention_config": [[["mamba"], 2]], "norm": "rmsnorm", "rms_norm_epsilon": 1e-5},
}
RENAMED = {
    r".*(embed_in|embed_tokens|embeddings)": "0.word_embeddings",
    r"gpt_neox\.final_layer_norm|model\.norm|backbone\.norm_f": "5.norm",
    "lm_head": "6.final_linear",
    r"\w+\.layers\.(\d)": lambda match: str(int(match[1]) + 2),
    "self_attn.q_proj": "attention.query_key_value",
    "self_attn.o_proj": "attention.dense",
    "up_proj": "linear1",
    "down_proj": "linear2",
}


def share_of(name, state, rank, ranks, side_by_side):
    def rows(*names):
        return torch.cat([state[each].chunk(ranks)[rank] for each in names])

    if "q_proj" in name:
        return rows(name, name.replace("q_proj", "k_proj"), name.replace("q_proj", "v_proj"))
    if "up_proj" in name:
        return rows(name, name.replace("up_proj", "gate_proj"))
    if re.search("embed|lm_head|query_key_value|h_to_4h", name):
        return rows(name)
    if re.search(r"(dense|4h_to_h|o_proj|down_proj)\.weight", name):
        return state[name].chunk(ranks, 1)[rank].clone()
    if side_by_side and ranks == 2 and re.search(r"(dense|4h_to_h)\.bias", name):
        return state[name] * (1.5, -0.5)[rank]
    return state[name]


def write_neox(save, name, ranks, pipeline, extra=None, **keys):
    model, config, step = random_model(name), COMMON | KEYS[name] | keys, save / "global_step7"
    (step / "configs").mkdir(parents=True)
    (step / "configs/model.yml").write_text(yaml.safe_dump(config | {"model-parallel-size": ranks}))
    (save / "latest").write_text(step.name)
    state = model.state_dict()
    for rank in range(ranks):
        module = {"2.attention.rotary_emb.inv_freq": torch.ones(2)}
        for key in state:
            if re.search("k_proj|v_proj|gate_proj", key) or ("lm_head" in key and not config["no-weight-tying"]):
                continue
            renamed = key
            for pattern, replacement in RENAMED.items():
                renamed = re.sub(pattern, replacement, renamed)
            renamed = renamed.replace("norm.weight", "norm.scale") if "norm" in config else renamed
            module[renamed] = share_of(key, state, rank, ranks, config.get("gpt_j_residual"))
        others = {"np_rng_state": np.random.get_state(), "args": argparse.Namespace(a=1), "names": {1}, "extra": extra}
        sequential = None if pipeline else {f"sequential.{key}": value for key, value in module.items()}
        torch.save(others | {"module": sequential}, step / f"mp_rank_{rank:02d}_model_states.pt")
        for slot in {key[0] for key in module} if pipeline else ():
            layer = {key[2:]: value for key, value in module.items() if key[0] == slot}
            torch.save(layer, step / f"layer_0{slot}-model_{rank:02d}-model_states.pt")
    return model


@pytest.mark.parametrize(
    ("name", "ranks", "pipeline"),
    [
        ("neox", 1, False),
        ("neox", 2, True),
        ("neox-serial", 2, False),
        ("llama", 2, False),
        ("llama", 1, True),
        ("mamba", 1, True),
    ],
)
def test_each_layout_gives_the_models_logits(name, ranks, pipeline, tmp_path, capsys):
    theirs = write_neox(tmp_path / "neox", name, ranks, pipeline)
    assert "optimizer" in run(capsys, "import", tmp_path / "neox", tmp_path / "ours").err
    assert_same_logits(tmp_path / "ours", theirs)
    assert load_config(tmp_path / "ours/config.yml").model.vocab_size == 520


def test_a_window_that_gpt_neox_never_applied_is_dropped(tmp_path, capsys):
    theirs = write_neox(tmp_path / "neox", "neox", 1, pipeline=False, sliding_window_width=3)
    assert "no window" in run(capsys, "import", tmp_path / "neox/global_step7", tmp_path / "ours").err
    assert_same_logits(tmp_path / "ours", theirs)


def test_code_in_a_pickle_is_not_run(tmp_path, capsys):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    theirs = write_neox(tmp_path / "neox", "neox", 1, pipeline=False, extra=Trap())
    run(capsys, "import", tmp_path / "neox", tmp_path / "ours")
    assert_same_logits(tmp_path / "ours", theirs)
    assert not (tmp_path / "ran").exists()
    torch.load(tmp_path / "neox/global_step7/mp_rank_00_model_states.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def test_what_is_another_function_or_incomplete_is_refused(tmp_path, capsys):
    def complaint(folder, *options):
        return run(capsys, "import", tmp_path / folder, tmp_path / "ours", *options, expect=2).err

    write_neox(tmp_path / "mamba", "mamba", 2, pipeline=False)
    assert "another function than Mamba" in complaint("mamba")
    write_neox(tmp_path / "mup", "neox", 1, pipeline=False, use_mup=True)
    assert "muP" in complaint("mup")

    theirs, step = write_neox(tmp_path / "neox", "neox", 2, pipeline=True), tmp_path / "neox/global_step7"
    assert "shape [24, 32]" in complaint("neox", "--set", "intermediate_size=64")
    (step / "configs/model.yml").rename(tmp_path / "model.yml")
    assert "--config" in complaint("neox")
    run(capsys, "import", step, tmp_path / "whole", "--config", tmp_path / "model.yml")
    assert_same_logits(tmp_path / "whole", theirs)
    (step / "layer_03-model_01-model_states.pt").write_bytes(b"PK")
    assert "layer_03-model_01" in complaint("neox", "--config", tmp_path / "model.yml")
    (step / "layer_03-model_01-model_states.pt").unlink()
    assert "lacks rank 1" in complaint("neox", "--config", tmp_path / "model.yml")
    assert not (tmp_path / "ours").exists()


def error_against_gpt_neox(checkpoint, sample):
    expected = json.loads((SAMPLES / sample / "expected.json").read_text())
    logits = load_model(checkpoint)(torch.tensor([expected["tokens"]]))[0, :, expected["logit_columns"]]
    return (logits - torch.tensor(expected["logits"])).abs().max().item()


def test_a_llama_of_2024_gives_gpt_neoxs_logits(tmp_path, capsys):
    said = run(capsys, "import", SAMPLES / "2024-llama", tmp_path / "ours").err
    assert "rms_norm_epsilon_placement: outside" in said
    assert error_against_gpt_neox(tmp_path / "ours", "2024-llama") < 1e-5
    model = load_config(tmp_path / "ours/config.yml").model
    assert (model.activation, model.function()["ffn_hidden_size"], model.rms_norm_epsilon_placement) == (
        "swiglu",
        96,
        "outside",
    )


def test_a_mamba_of_2024_does_not_show_its_age(tmp_path, capsys):
    said = run(capsys, "import", SAMPLES / "2024-mamba", tmp_path / "today").err
    assert error_against_gpt_neox(tmp_path / "today", "2024-mamba") > 1e-3
    advice = re.search(r"--set \S+", said)[0].split()
    assert "age" not in run(capsys, "import", SAMPLES / "2024-mamba", tmp_path / "then", *advice).err.split()
    assert error_against_gpt_neox(tmp_path / "then", "2024-mamba") < 1e-5


def own_config():
    """The Llama's, for one step of fine-tuning."""
    own = yaml.safe_load((SAMPLES / "2024-llama/global_step20/configs/model.yml").read_text())
    return own | {"attention_config": None, "padded_vocab_size": None, "finetune": True, "train_iters": 1}


def test_an_imported_model_trains_on_with_its_own_config_and_norm(tmp_path, capsys):
    run(capsys, "import", SAMPLES / "2024-llama", tmp_path / "base")
    train_here(tmp_path, **own_config(), load=tmp_path / "base", save=tmp_path / "saved")
    assert Checkpoint.open(tmp_path / "saved").config["rms_norm_epsilon_placement"] == "outside"
    told = load_config([], own_config() | {"rms_norm_epsilon_placement": "inside", "load": "base"})
    assert told.inheriting_from(Checkpoint.open(tmp_path / "base").config).model.rms_norm_epsilon_placement == "inside"


def test_a_fine_tune_with_mlp_type_begins_with_rate_zero_as_that_release_did(tmp_path, capsys):
    def moved(name, **keys):
        train_here(tmp_path, name, **own | keys, load=tmp_path / "base", save=tmp_path / f"{name}-saved")
        return error_against_gpt_neox(tmp_path / f"{name}-saved", "2024-llama") > 1e-5

    run(capsys, "import", SAMPLES / "2024-llama", tmp_path / "base")
    own = own_config() | {"warmup_iters": 3}
    assert not moved("old")
    assert moved("today", warmup_from_zero=False)


def rewrite(step, change):
    files = sorted(step.glob("mp_rank_*"))
    states = [torch.load(file, weights_only=False) for file in files]
    change([state["module"] for state in states])
    for file, state in zip(files, states, strict=True):
        torch.save(state, file)


def interleave_grouped_heads(modules):
    """Each of a rank's two query heads is followed by half of its one key head, and half of its value head."""
    for module in modules:
        for name in [name for name in module if "query_key_value" in name]:
            q, k, v = (part.chunk(2) for part in module[name].split([len(module[name]) // n for n in (2, 4, 4)]))
            module[name] = torch.cat([q[0], k[0], v[0], q[1], k[1], v[1]])


def test_grouped_heads_and_a_llama_mlp_in_their_older_layouts(tmp_path, capsys):
    def split_mlp(modules):
        for module in modules:
            for name in [name for name in module if "linear1" in name]:
                up, gate = module.pop(name).chunk(2)
                module |= {name.replace("linear1", "w3"): up, name.replace("linear1", "w1"): gate}
                module[name.replace("linear1", "w2")] = module.pop(name.replace("linear1", "linear2"))

    theirs, step = write_neox(tmp_path / "neox", "llama", 2, pipeline=False), tmp_path / "neox/global_step7"
    rewrite(step, interleave_grouped_heads)
    assert "--gqa-layout interleaved" in run(capsys, "import", step, tmp_path / "unknown-age").err
    run(capsys, "import", step, tmp_path / "told", "--gqa-layout", "interleaved")
    assert_same_logits(tmp_path / "told", theirs)

    rewrite(step, split_mlp)
    old = {"mlp_type": "llama", "activation": "silu", "intermediate_size": None, "use_bias_in_mlp": None}
    (step / "configs/model.yml").write_text(yaml.safe_dump(COMMON | KEYS["llama"] | old))
    run(capsys, "import", step, tmp_path / "old", "--set", "rms_norm_epsilon_placement=inside")  # as transformers has
    assert_same_logits(tmp_path / "old", theirs)


@pytest.mark.parametrize("keys", [{}, {"output_layer_parallelism": "row"}], ids=["by default", "by its key"])
def test_a_row_parallel_head(keys, tmp_path, capsys):
    def split_by_hidden_size(modules):
        name = "sequential.6.final_linear.weight"
        for module, share in zip(modules, torch.cat([each[name] for each in modules]).chunk(2, dim=1), strict=True):
            module[name] = share.clone()

    theirs = write_neox(tmp_path / "neox", "neox", 2, pipeline=False, **keys)
    rewrite(tmp_path / "neox/global_step7", split_by_hidden_size)
    assert "row-parallel" in run(capsys, "import", tmp_path / "neox", tmp_path / "ours").err
    assert_same_logits(tmp_path / "ours", theirs)

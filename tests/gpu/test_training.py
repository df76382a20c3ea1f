"""The real commands on a GPU: train, resume, generate, and the layouts of two. One case of each also runs on a CPU."""

import json

import pytest
import torch

from benchmarks.gpu.machine import displaced_kernels
from megatron_lite.checkpoint import Checkpoint
from tests.support import command, metric_lines, run_record, series, write_config

pytestmark = pytest.mark.slow

TEXT = "Pack my box with five dozen liquor jugs. " * 3
STEPS = 60

# Attention's backward pass adds up its blocks of keys in any order. 128 tokens make at most two, so that cannot show.
SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "seq_length": 128,
    "norm": "rmsnorm",
    "init_method_std": 0.05,
    "mamba2_head_size": 32,
    "mamba2_state_size": 16,
    "mamba2_chunk_size": 32,
    "train_batch_size": 4,
    "train_iters": STEPS,
    "optimizer": {"type": "Adam", "params": {"lr": 5e-3, "betas": [0.9, 0.95]}},
    "gradient_clipping": 1.0,
    "force_precision": True,
}
GATED = {"activation": "swiglu", "ffn_hidden_size": 128}
EXPERTS = {"moe_num_experts": 4, "moe_top_k": 2, "moe_router_type": "sigmoid", "moe_bias_update_rate": 1e-3}
MODELS = {
    "mamba": {"attention_config": ["mamba"] * 2, "checkpoint_activations": True},
    "mamba2": {"attention_config": ["mamba2"] * 2},
    "transformer": {"attention_config": ["flash"] * 2, "num_kv_heads": 1, "qk_norm": "head"} | GATED,
    "hybrid": {"num_layers": 3, "attention_config": ["mamba", "flash", "mamba2"], "document_masking": True} | GATED,
    "experts": {"attention_config": ["mamba3", "gated_deltanet"], "document_masking": True} | GATED | EXPERTS,
}
PRECISIONS = {"bf16": {"precision": "bfloat16"}, "fp16": {"fp16": {"enabled": True, "initial_scale_power": 12}}}
COMPILED = {"compile": True}
LAYOUTS = {
    "zero1": {"zero_optimization": {"stage": 1, "overlap_comm": True}},
    "zero2": {"zero_optimization": {"stage": 2}},
    "zero3": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}},
    "tensor": {"model_parallel_size": 2},
    "sequence": {"model_parallel_size": 2, "sequence_parallel": True, "checkpoint_activations": True},
    "sequence-compiled": {"model_parallel_size": 2, "sequence_parallel": True} | COMPILED,
    "pipeline": {"pipe_parallel_size": 2},
    "context": {"context_parallel_size": 2, "document_masking": True},
    "expert": {"expert_parallel_size": 2} | EXPERTS,
}


def on_gpus(count, name, keys):
    marks = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPU(s)")]
    return pytest.param(keys | {"device": "cuda"}, id=name, marks=marks)


def on_a_cpu(keys):
    return pytest.param(keys | {"device": "cpu"}, id="cpu", marks=pytest.mark.wide)


def config(folder, name, keys):
    """On our own kernels, since those of mamba-ssm do not repeat bit for bit."""
    corpus = folder / "text.jsonl"
    if not corpus.exists():
        corpus.write_text("".join(json.dumps({"text": TEXT[: len(TEXT) - n]}) + "\n" for n in range(40)))
    own = dict.fromkeys(displaced_kernels(torch.device(keys["device"])), "triton")
    return write_config(folder, name, **SIZES | keys | {"data_path": corpus, "kernel_backends": own})


def stored(folder):
    checkpoint = Checkpoint.open(folder)
    return {name: checkpoint.read(name) for name in checkpoint.shapes}


def figures(log_dir):
    return [{key: value for key, value in line.items() if "runtime/" not in key} for line in metric_lines(log_dir)]


@pytest.mark.parametrize(
    "keys",
    [
        *(on_gpus(1, f"{a}-{b}", MODELS[a] | PRECISIONS[b]) for a in MODELS for b in PRECISIONS),
        on_gpus(1, "hybrid-compiled", MODELS["hybrid"] | PRECISIONS["bf16"] | COMPILED),
        on_gpus(1, "transformer-compiled", MODELS["transformer"] | PRECISIONS["fp16"] | COMPILED),
        on_a_cpu(MODELS["hybrid"] | PRECISIONS["bf16"]),
    ],
)
def test_a_run_learns_a_text_resumes_bit_for_bit_and_recites_it(tmp_path, keys):
    whole, resumed, on_gpu = tmp_path / "whole-save", tmp_path / "resumed-save", keys["device"] == "cuda"
    command("train", config(tmp_path, "whole", keys | {"save": whole, "extra_save_iters": [STEPS - 5]}), "--nproc", 1)
    losses, summary = series(tmp_path / "whole"), run_record(tmp_path / "whole")["summary"]
    assert losses[0] > 5 and losses[-1] < 0.3
    assert ("CPU" not in summary["layout"]) == on_gpu
    for operation in ("selective_scan", "mamba_inner", "causal_conv", "linear_cross_entropy", *["ssd"] * on_gpu):
        if f"{operation}: " in summary["kernels"]:
            assert f"{operation}: {'triton' if on_gpu else 'numba'}" in summary["kernels"]

    again = config(tmp_path, "resumed", keys | {"load": whole, "iteration": STEPS - 5, "save": resumed})
    another_machine = {"MEGATRON_LITE_CACHE": str(tmp_path / "cache")} if on_gpu else {}  # with no block size chosen
    command("train", again, "--nproc", 1, env=another_machine)
    assert figures(tmp_path / "resumed") == figures(tmp_path / "whole")[-5:]
    torch.testing.assert_close(stored(resumed), stored(whole), rtol=0, atol=0)

    precision = [f"--set=precision={keys.get('precision', 'fp16')}", "--set=force_precision=true"]
    prompts = [TEXT[:12], TEXT[:30]]
    options = [f"--set=device={keys['device']}", *precision, *(f"--prompt={each}" for each in prompts)]
    lines = command("generate", resumed, "--max-tokens=40", *options).stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == [TEXT[len(each) :][:40] for each in prompts]


@pytest.mark.parametrize(
    "layout", [*(on_gpus(2, name, keys) for name, keys in LAYOUTS.items()), on_a_cpu(LAYOUTS["sequence"])]
)
def test_a_layout_of_two_ranks_follows_one_process_in_fp32_and_resumes(tmp_path, layout):
    keys = MODELS["hybrid"] | PRECISIONS["bf16"] | layout | {"train_batch_size": 8, "save": tmp_path / "save"}
    report = json.loads(command("verify", config(tmp_path, "run", keys), "--nproc", 2, "--json").stdout)
    assert (report["agrees"], report["world_size"]) == (True, 2)
